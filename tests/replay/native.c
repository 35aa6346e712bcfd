/* An extension that counts, in a C global, each way in which it can be entered. */
#include <Python.h>

static long entries;

long enter_from_ctypes(void) { return ++entries; }

static PyObject *enter(PyObject *self, PyObject *other) { return PyLong_FromLong(++entries); }

static PyObject *count(PyObject *self, PyObject *unused) { return PyLong_FromLong(entries); }

static PyObject *call(PyObject *self, PyObject *args, PyObject *kwargs) { return enter(self, args); }

static PyObject *get(PyObject *self, void *closure) { return enter(self, NULL); }

static PyObject *new(PyTypeObject *kind, PyObject *args, PyObject *kwargs) {
    entries++;
    return kind->tp_alloc(kind, 0);
}

static PyMappingMethods mapping = {.mp_subscript = enter};
static PyGetSetDef getters[] = {{"entered", get}, {NULL}};

/* With no dot in its name, it claims to be in `builtins`. */
static PyTypeObject Counter = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "Counter",
    .tp_basicsize = sizeof(PyObject),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = new,
    .tp_call = call,
    .tp_as_mapping = &mapping,
    .tp_getset = getters,
};

static PyMethodDef functions[] = {{"enter", enter, METH_O}, {"count", count, METH_NOARGS}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, NAME, NULL, -1, functions};

PyMODINIT_FUNC INIT(void) {
    PyObject *module = PyModule_Create(&definition);
    return module && PyModule_AddType(module, &Counter) == 0 ? module : NULL;
}
