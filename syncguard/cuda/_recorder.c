/* Appends the CUDA driver calls of every thread to a ring buffer, for recording.py to read.
 *
 * It also keeps the launch log, which detectors/crashes/launch_log.py reads after a fault.
 *
 * CUPTI calls `on_call` on the thread that made the call. That never takes the GIL: the driver is
 * called under the allocator's lock, where waiting for the GIL can deadlock. A thread reads only
 * its own Python frames, which cannot change while it is in a driver call. `lock` guards all that
 * threads share, and no driver or Python call that can block is made under it.
 *
 * CUPTI does not support calling the driver from a callback. Three read-only queries have no
 * substitute: a kernel's parameters, whether an address is pinned, and a stream's flags. Their
 * answers are kept, so an iteration that repeats an earlier one makes none of them. Nor can a
 * progress marker be queued from anywhere else.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#define Py_BUILD_CORE
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe.h>
#elif PY_VERSION_HEX >= 0x030B0000
#include <internal/pycore_frame.h>
#else
#include <frameobject.h>
#endif
#include <dlfcn.h>
#include <execinfo.h>
#include <pthread.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

typedef uint64_t u64;
typedef uint32_t u32;

/* These are the same numbers as `Kind` and `Flag` in driver_calls.py. */
enum { KERNEL = 1, OPAQUE, COPY, MEMSET, RECORD, WAIT, WAIT_ALL, SYNC_EVENT, SYNC_STREAM, SYNC_ALL,
       CAPTURE_BEGIN, CAPTURE_END, ALLOC_ASYNC, UNLOAD, SOURCE_CHANGED, OWN_WORK, HOST_READ,
       HOST_WRITE, STEP_START, STEP_END, CHECK, SIGNAL, DESTROY_STREAM, MAP };
enum { OWN = 1, POLL = 2, IMPLIED = 4, LEGACY = 8, BLOCKING = 16, AUTOGRAD = 32, BACKGROUND = 64,
       TO_PINNED = 128, TO_PAGEABLE = 256, FROM_PINNED = 512, FROM_PAGEABLE = 1024,
       GRAPH = 2048, PER_THREAD = 1 << 16, CONFIGURED = 1 << 17 };
enum { RING_BYTES = 32 << 20, CALL_IDS = 1024, SLOTS = 1 << 16, SEEN_BITS = 1 << 23, MAX_DEPTH = 128,
       MAX_PARAMS = 256, MAX_PARAM_BYTES = 32768, ANSWERS = 1 << 14,
       MAX_CALLERS = 32, LOG_STREAMS = 256, LOG_LAUNCHES = 1 << 14, LOG_BYTES = 2 << 20,
       UPLOADS = 8, SAMPLES = 32, LAUNCH_NS = 20000,
       CALL_NS = 4000 /* Recording adds this to a call. The budget assumes the same. */ };

typedef struct {  /* These are the first fields of CUpti_CallbackData. */
    int is_exit;
    const char *function, *params;
    const int *result;
    const char *symbol;
    u64 context;
} CallData;

/* A Layout gives the byte offset of each of a call's parameters, or -1 if it has none. */
typedef struct { int kind, flags, stream, a, b, c, unit; } Layout;

typedef struct {  /* recording.py decodes this. In the ring, a kernel's arguments follow it. */
    u32 bytes;
    uint16_t kind, flags;
    u32 thread, stack;
    u64 time, stream, a, b, c, context;
} Entry;

typedef struct { int kind; Py_ssize_t length; void *data; } Text;
/* A Place says where the text of one log, known by its serial, holds a line, a stack or a name. */
typedef struct { u32 log, at; } Place;
typedef struct { Text file, function; int line; Place logged; } Line;
typedef struct { int count; void *addresses[MAX_CALLERS]; } Callers;
/* A Stack's `pattern` is a hash of the frames that it would have with no operator overridden. */
typedef struct { int depth; u64 pattern; Callers *of_poll; Place logged; u32 lines[]; } Stack;
typedef struct {
    char *name;
    u64 epoch, largest_grid;
    Place logged;
    int is_suspect;  /* This is 1 or 0 once Python has judged the name, and -1 until then. */
    int count;
    u32 spans[MAX_PARAMS][2];
} Kernel;
typedef struct { u64 keys[SLOTS]; void *values[SLOTS]; int count; } Table;
/* An Upload is a recent copy from pinned memory, with a checksum of some of its source's bytes. */
typedef struct { u64 source, bytes, sum, stream, syncs, time; u32 stack; } Upload;
/* An Answer is what the driver said of an address or a stream. It holds for one generation. */
typedef struct { u64 subject, generation; int flags; } Answer;

/* launch_log.py explains these, which are a stored format. */
enum { MARKED = 1, OF_A_GRAPH = 2 };
typedef struct {
    u64 number, grid;
    u32 turn, name, stack, node, next_node;
    uint16_t stream, flags;
} Launch;
typedef struct {
    u64 magic, format, first, count, suspects, error, reached[LOG_STREAMS];
    Launch launches[LOG_LAUNCHES];
    char text[];
} Log;
/* A Lane is what the host knows of a logged stream. It is open while a marker's kernel is last. */
typedef struct { u64 stream, latest, marker, turn; int is_open; } Lane;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Layout layouts[CALL_IDS];
static Table lines, stacks, kernels;
static Upload uploads[UPLOADS];
static Answer answers[ANSWERS];
static u64 generation = 1;  /* This advances whenever an address or a stream may have changed. */
static char ring[RING_BYTES], seen[SEEN_BITS / 8], forwarded[CALL_IDS];
static volatile int is_on, is_first_step, captures;
static u64 position, epoch, salt, last_stream, next_upload, syncs, threads;
static struct {  /* `Totals` in recorder.py explains these counts. */
    u64 entries, new_pairs, switches, downloads, changes, waited, exposed, questions;
    u64 backward_graphs;
} totals, at_last_sync;
static int (*function_param)(u64, size_t, size_t *, size_t *);
static int (*kernel_param)(u64, size_t, size_t *, size_t *);
static int (*pointer_attribute)(void *, int, u64);
static int (*stream_flags)(u64, unsigned *);
static int (*is_capturing)(u64, int *);
static int (*write_value)(u64, u64, u64, unsigned);
static u32 kernel_ids[SLOTS], judged_kernels;
static PyObject *override_code;

static Log *volatile launch_log;
static struct {
    u64 context, on_device, turn, turns, stride;
    u32 serial, text_end, lane_count;
    volatile int is_on;
    Lane lanes[LOG_STREAMS];
} logging;
static struct {  /* `AutogradLayout` in torch_private/nodes.py explains these. */
    u64 (*next_number)(void);
    size_t module_and_offset[2], number_offset;
} autograd;
extern void *__tls_get_addr(size_t *module_and_offset);

static __thread struct {  /* Each thread has its own. `own_since` is 0 outside the guard's work. */
    void (*forward)(void *, int, u32, const CallData *);
    u64 own_since, entered, last_key;
    u32 number;
    int flags, copy_blocks, has_downloaded, is_probing, is_marking;
} self;

static u64 mix(u64 hash, u64 value) {
    hash = (hash ^ value) * 0x9E3779B97F4A7C15u;
    return hash ^ hash >> 29;
}

static u64 now(void) {  /* Read the clock that the allocator's history uses. */
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    return time.tv_sec * 1000000000ull + time.tv_nsec;
}

static u64 word(const char *start, int offset) {
    u64 value = 0;
    if (offset >= 0) memcpy(&value, start + offset, sizeof value);
    return value;
}

/* Return a key's slot, which is its id for good. Slot 0 stays empty, and a full table gives it. */
static u32 slot_of(Table *table, u64 key) {
    u32 slot = key % SLOTS;
    while (!slot || (table->values[slot] && table->keys[slot] != key)) slot = (slot + 1) % SLOTS;
    return table->values[slot] || table->count < SLOTS / 4 * 3 ? slot : 0;
}

static u32 fill(Table *table, u32 slot, u64 key, void *value) {
    if (!value) return 0;
    table->keys[slot] = key;
    table->values[slot] = value;
    table->count++;
    return slot;
}

static Text copy_text(PyObject *text) {
    Text copy = {PyUnicode_KIND(text), PyUnicode_GET_LENGTH(text), NULL};
    if ((copy.data = malloc(copy.length * copy.kind + 1)))
        memcpy(copy.data, PyUnicode_DATA(text), copy.length * copy.kind);
    return copy;
}

/* Hash an instruction. Its code's address is not enough, since a freed one's may be reused. */
static u64 line_key(PyCodeObject *code, int index) {
    return mix(mix(mix(index, (u64)code), (u64)code->co_filename), code->co_firstlineno);
}

static u32 line_id(PyCodeObject *code, int index) {
    u64 key = line_key(code, index);
    u32 slot = slot_of(&lines, key);
    if (!slot || lines.values[slot]) return slot;
    Line *line = malloc(sizeof *line);
    if (line)
        *line = (Line){copy_text(code->co_filename), copy_text(code->co_name),
                       PyCode_Addr2Line(code, index * sizeof(_Py_CODEUNIT)), {0}};
    return fill(&lines, slot, key, line);
}

/* Return the id of this thread's Python stack, or 0 if it has none. Hold the lock, not the GIL. */
static u32 stack_id(void) {
    PyThreadState *state = Py_IsInitialized() ? PyGILState_GetThisThreadState() : NULL;
    PyCodeObject *codes[MAX_DEPTH];
    int indices[MAX_DEPTH], depth = 0;
    u64 key = 0;
#if PY_VERSION_HEX >= 0x030D0000
    _PyInterpreterFrame *frame = state ? state->current_frame : NULL;
#define CODE_OF _PyFrame_GetCode
#elif PY_VERSION_HEX >= 0x030B0000
    _PyInterpreterFrame *frame = state ? state->cframe->current_frame : NULL;
#define CODE_OF(frame) (frame)->f_code
#else
    PyFrameObject *frame = state ? state->frame : NULL;
#define CODE_OF(frame) (frame)->f_code
#define previous f_back
#define _PyFrame_IsIncomplete(frame) 0
#define _PyInterpreterFrame_LASTI(frame) (frame)->f_lasti
#endif
    for (; frame && depth < MAX_DEPTH; frame = frame->previous) {
        if (_PyFrame_IsIncomplete(frame)) continue;
        codes[depth] = CODE_OF(frame);
        indices[depth] = _PyInterpreterFrame_LASTI(frame);
        key = mix(key, line_key(codes[depth], indices[depth]));
        depth++;
    }
    u32 slot = depth ? slot_of(&stacks, key) : 0;
    if (!slot || stacks.values[slot]) return slot;
    Stack *stack = malloc(sizeof *stack + depth * sizeof(u32));
    if (stack) *stack = (Stack){.depth = depth};
    for (int i = 0; stack && i < depth; i++) {
        stack->lines[i] = line_id(codes[i], indices[i]);
        stack->pattern = mix(stack->pattern, line_key(codes[i], indices[i]));
        if ((PyObject *)codes[i] == override_code) stack->pattern = 0;
    }
    return fill(&stacks, slot, key, stack);
}

/* Return the id of a kernel, and ask the driver for its parameters if they are not known.
 *
 * After a module is unloaded, or a time in which that would have gone unseen, a handle may be
 * another kernel's. Each such time starts a new `epoch`, in which every handle is checked again. */
static u32 kernel_id(u64 function, const char *name) {
    if (!name) return 0;
    for (u64 key = mix(0, function);; key = mix(key, 1)) {
        pthread_mutex_lock(&lock);
        u32 slot = slot_of(&kernels, key);
        Kernel *known = kernels.values[slot];
        int is_current = known && known->epoch == epoch;
        totals.questions += slot && !is_current;
        pthread_mutex_unlock(&lock);
        if (!slot || is_current) return slot;
        Kernel found = {.is_suspect = -1};
        size_t offset, size;
        int (*param)(u64, size_t, size_t *, size_t *) = kernel_param ? function_param : NULL;
        if (param && param(function, 0, &offset, &size)) param = kernel_param;
        while (param && found.count < MAX_PARAMS && !param(function, found.count, &offset, &size) &&
               offset + size <= MAX_PARAM_BYTES) {
            found.spans[found.count][0] = offset;
            found.spans[found.count++][1] = size;
        }
        size_t bytes = offsetof(Kernel, spans) + found.count * sizeof *found.spans;
        pthread_mutex_lock(&lock);
        slot = slot_of(&kernels, key);
        if (slot && !kernels.values[slot] && (found.name = strdup(name))) {
            Kernel *kept = malloc(bytes);
            kernel_ids[kernels.count] = slot;
            fill(&kernels, slot, key, kept ? memcpy(kept, &found, bytes) : NULL);
        }
        known = kernels.values[slot];
        is_current = known && known->count == found.count && !strcmp(known->name, name) &&
                     !memcmp(known->spans, found.spans, found.count * sizeof *found.spans);
        if (is_current) known->epoch = epoch;
        pthread_mutex_unlock(&lock);
        if (is_current || !known) return known ? slot : 0;
    }
}

static void write_at(u64 at, const void *data, size_t bytes) {
    size_t start = at % RING_BYTES, first = Py_MIN(bytes, RING_BYTES - start);
    memcpy(ring + start, data, first);
    memcpy(ring, (const char *)data + first, bytes - first);
}

/* Mark a pattern as seen in the current loop, and return whether it is new. */
static int note_pattern(u64 key) {
    u64 bit = mix(salt, key) % SEEN_BITS;
    if (seen[bit / 8] & 1 << bit % 8) return 0;
    if (++totals.new_pairs % (SEEN_BITS / 16) == 0) memset(seen, 0, sizeof seen);
    seen[bit / 8] |= 1 << bit % 8;
    return 1;
}

/* Stamp an entry, add it to the ring and count it in the totals. Hold the lock.
 *
 * A pattern is new if one thread makes two calls in a row that none has before. */
static void append(Entry *entry) {
    int kind = entry->kind;
    if (!self.number) {
        char name[17] = "";
        prctl(PR_GET_NAME, name);
        self.number = ++threads;
        self.flags = !strncmp(name, "pt_autograd", 11) ? AUTOGRAD
                     : !strncmp(name, "pt_nccl", 7)    ? BACKGROUND : 0;
    }
    entry->bytes += sizeof *entry;
    entry->flags |= self.flags;
    entry->thread = self.number;
    entry->time = now();
    if (kind != OWN_WORK && (kind < STEP_START || kind > CHECK) && !entry->stack)
        entry->stack = stack_id();
    write_at(position, entry, sizeof *entry);
    position += entry->bytes;
    syncs += kind >= SYNC_EVENT && kind <= SYNC_ALL && !(entry->flags & OWN);
    if (entry->flags & (OWN | POLL | IMPLIED) || kind == RECORD || kind == SOURCE_CHANGED) return;
    const Stack *stack = stacks.values[entry->stack];
    u64 key = mix(mix(mix(0, kind), stack ? stack->pattern : 0), entry->flags & ~AUTOGRAD);
    note_pattern(mix(self.last_key * 3, key));
    self.last_key = key;
    totals.entries++;
    totals.backward_graphs += entry->flags & GRAPH && entry->flags & AUTOGRAD;
    totals.downloads -= self.has_downloaded && kind == SYNC_STREAM;  /* It was a blocking one. */
    self.has_downloaded = kind == COPY && entry->flags & TO_PINNED;
    totals.downloads += self.has_downloaded;
    /* cuDNN clears memory on a stream of its own as it starts. That is no use of a side stream. */
    if (kind < MEMSET || (kind == MEMSET && !is_first_step)) {
        totals.switches += last_stream && last_stream != entry->stream;
        last_stream = entry->stream;
    }
}

/* Return a checksum of a few evenly spread words of an upload's source. */
static u64 sample(const Upload *upload) {
    u64 sum = 0, size = Py_MIN(upload->bytes, 8), count = Py_MIN(upload->bytes / size, SAMPLES);
    for (u64 i = 0; i < count; i++) {
        u64 value = 0, at = count > 1 ? (upload->bytes - size) * i / (count - 1) : 0;
        memcpy(&value, (const char *)upload->source + at, size);
        sum = mix(sum, value);
    }
    return sum;
}

/* Record each recent upload whose source has changed. Hold the lock.
 *
 * Memory that a program has registered may have been unmapped since, which `msync` shows. */
static void look_at_uploads(void) {
    for (Upload *upload = uploads; upload < uploads + UPLOADS; upload++) {
        if (!upload->bytes) continue;
        u64 margin = upload->source % getpagesize();
        if (!msync((char *)upload->source - margin, upload->bytes + margin, MS_ASYNC)) {
            if (sample(upload) == upload->sum) continue;
            append(&(Entry){.kind = SOURCE_CHANGED, .a = upload->source, .b = upload->time,
                            .c = upload->bytes});
            note_pattern(mix(upload->stack, upload->syncs == syncs));
            totals.changes++;
        }
        upload->bytes = 0;
    }
}

/* Stop checking the sources of one stream's uploads, or with 0 of all. */
static void forget_uploads(u64 stream) {
    for (Upload *upload = uploads; upload < uploads + UPLOADS; upload++)
        if (!stream || upload->stream == stream) upload->bytes = 0;
}

static int ask_about_address(u64 address) {
    unsigned type = 0;
    if (!pointer_attribute || pointer_attribute(&type, 2, address))
        return TO_PAGEABLE | FROM_PAGEABLE;
    return type == 1 ? TO_PINNED | FROM_PINNED : 0;
}

static int ask_about_stream(u64 stream) {
    unsigned flags = 1;
    return stream_flags && !stream_flags(stream, &flags) && !(flags & 1) ? BLOCKING : 0;
}

/* Return the flags of an address or a stream, and ask the driver only if its answer is stale. */
static int flags_of(u64 subject, int (*ask)(u64)) {
    Answer *kept = &answers[mix(0, subject) % ANSWERS];
    pthread_mutex_lock(&lock);
    Answer answer = *kept;
    u64 current = generation;
    int is_known = answer.subject == subject && answer.generation == current;
    totals.questions += !is_known;
    pthread_mutex_unlock(&lock);
    if (is_known) return answer.flags;
    answer = (Answer){subject, current, ask(subject)};
    pthread_mutex_lock(&lock);
    *kept = answer;
    pthread_mutex_unlock(&lock);
    return answer.flags;
}

static void forget_answers(void) {
    pthread_mutex_lock(&lock);
    generation++;
    pthread_mutex_unlock(&lock);
}

/* Return the stream that a call names, in the form that another call of the driver takes. */
static u64 handle_of(const Layout *layout, const CallData *call) {
    const char *params = call->params;
    const char *config = layout->flags & CONFIGURED ? (const char *)word(params, 0) : params;
    u64 stream = word(config, layout->stream);
    return stream ? stream : layout->flags & PER_THREAD ? 2 : 1;
}

/* Return a launch's grid, as x + (y << 32). */
static u64 grid_of(const Layout *layout, const CallData *call) {
    const char *params = call->params;
    return layout->flags & CONFIGURED ? word((const char *)word(params, 0), 0) : word(params, 8);
}

/* Add some bytes to the log's text, and return their place or 0 if it is full. Hold the lock. */
static u32 log_bytes(const void *data, u32 bytes) {
    u32 at = logging.text_end;
    if (!data || sizeof(Log) + at + sizeof bytes + bytes > LOG_BYTES) return 0;
    memcpy(launch_log->text + at, &bytes, sizeof bytes);
    memcpy(launch_log->text + at + sizeof bytes, data, bytes);
    logging.text_end += sizeof bytes + bytes;
    return at;
}

static u32 log_line(Line *line) {
    if (line && line->logged.log != logging.serial) {
        Text file = line->file, function = line->function;
        u32 row[] = {line->line, file.kind, log_bytes(file.data, file.length * file.kind),
                     function.kind, log_bytes(function.data, function.length * function.kind)};
        line->logged = (Place){logging.serial, log_bytes(row, sizeof row)};
    }
    return line ? line->logged.at : 0;
}

static u32 log_stack(Stack *stack) {
    if (stack && stack->logged.log != logging.serial) {
        u32 rows[MAX_DEPTH];
        for (int i = 0; i < stack->depth; i++) rows[i] = log_line(lines.values[stack->lines[i]]);
        stack->logged = (Place){logging.serial, log_bytes(rows, stack->depth * sizeof *rows)};
    }
    return stack ? stack->logged.at : 0;
}

static u32 log_name(Kernel *kernel) {
    if (kernel && kernel->logged.log != logging.serial)
        kernel->logged = (Place){logging.serial, log_bytes(kernel->name, strlen(kernel->name))};
    return kernel ? kernel->logged.at : 0;
}

/* Return a stream's lane, or NULL if there is no log or no room in it. Hold the lock. */
static Lane *lane_of(u64 handle) {
    if (!launch_log) return NULL;
    u64 stream = handle == 2 ? (u64)&self : handle;
    Lane *lane = logging.lanes, *end = lane + logging.lane_count;
    while (lane < end && lane->stream != stream) lane++;
    if (lane == logging.lanes + LOG_STREAMS) return NULL;
    if (lane == end) logging.lane_count++, *lane = (Lane){.stream = stream};
    return lane;
}

/* Have a stream write its lane's latest marker to the log. This releases the lock. */
static void queue_marker(Lane *lane, u64 handle, u64 marker) {
    u64 address = logging.on_device + offsetof(Log, reached) + 8 * (lane - logging.lanes);
    int status = 0;
    lane->marker = marker;
    pthread_mutex_unlock(&lock);
    self.is_marking = 1;
    if (!is_capturing(handle, &status) && !status) write_value(handle, address, marker, 0);
    self.is_marking = 0;
}

/* Return one more than the number of the autograd node that this thread is running, or 0. */
static u32 running_node(void) {
    if (!autograd.module_and_offset[0]) return 0;
    const char *node = *(const char **)__tls_get_addr(autograd.module_and_offset);
    return node ? word(node, autograd.number_offset) + 1 : 0;
}

/* Add a launch to the log, with a marker before it if one is due, and return its stack's id.
 *
 * A marker only ever goes just before other work on its stream. Streams can share a hardware queue,
 * where a marker after a kernel could hold up another stream's, for which that kernel may wait. */
static u32 log_launch(const Layout *layout, const CallData *call, u32 id) {
    u64 handle = handle_of(layout, call), grid = id ? grid_of(layout, call) : 0;
    u64 blocks = (u32)grid * (grid >> 32);
    u32 node = running_node(), next_node = autograd.next_number ? autograd.next_number() : 0;
    pthread_mutex_lock(&lock);
    Lane *lane = lane_of(handle);
    if (!lane) {
        pthread_mutex_unlock(&lock);
        return 0;
    }
    Log *log = launch_log;
    Kernel *kernel = kernels.values[id];
    int is_suspect = !kernel || kernel->is_suspect;
    int is_new = kernel && (kernel->is_suspect < 0 || blocks > kernel->largest_grid);
    int is_due = is_suspect && ++log->suspects % logging.stride == 0;
    int is_marked = is_new || is_due || lane->is_open || lane->turn != logging.turns;
    if (kernel) kernel->largest_grid = Py_MAX(kernel->largest_grid, blocks);
    u32 stack = stack_id();
    u64 number = log->count + 1;
    int flags = (is_marked ? MARKED : 0) | (layout->flags & GRAPH ? OF_A_GRAPH : 0);
    log->launches[number % LOG_LAUNCHES] = (Launch){
        number, grid, logging.turn, log_name(kernel), log_stack(stacks.values[stack]), node,
        next_node, lane - logging.lanes, flags};
    lane->latest = log->count = number;
    lane->turn = logging.turns;
    lane->is_open = is_new || is_due;
    if (is_marked) queue_marker(lane, handle, 2 * number);
    else pthread_mutex_unlock(&lock);
    return stack;
}

/* Mark the end of a stream's last kernel, if a marker has said that it began. */
static void close_lane(u64 handle) {
    pthread_mutex_lock(&lock);
    Lane *lane = lane_of(handle);
    if (lane && lane->is_open) lane->is_open = 0, queue_marker(lane, handle, 2 * lane->latest + 1);
    else pthread_mutex_unlock(&lock);
}

/* Keep the first error that leaves a context unusable, since the process may not live to tell. */
static void log_error(int error) {
    if (error != 700 && error != 710 && (error < 714 || error > 719)) return;
    pthread_mutex_lock(&lock);
    if (launch_log && !launch_log->error) launch_log->error = error;
    pthread_mutex_unlock(&lock);
}

/* Read a call's parameters. A default stream gets a key that is unique to its context or thread. */
static Entry entry_for(const Layout *layout, const CallData *call) {
    const char *params = call->params;
    Entry entry = {.kind = layout->kind, .stream = handle_of(layout, call),
                   .a = word(params, layout->a), .b = word(params, layout->b),
                   .c = word(params, layout->c) * layout->unit, .context = call->context};
    entry.flags = (layout->flags & (POLL | IMPLIED | GRAPH)) | (self.own_since ? OWN : 0);
    if (entry.stream == 2) {
        entry.stream = (u64)&self;
        entry.flags |= BLOCKING;
    } else if (entry.stream == 1) {
        entry.stream = call->context | 1;
        entry.flags |= LEGACY;
    } else if (!captures) {
        entry.flags |= flags_of(entry.stream, ask_about_stream);
    }
    return entry;
}

/* Append a launch with its arguments, whether they were given one by one or packed in `extra`. */
static void record_kernel(Entry *entry, const Layout *layout, const CallData *call, u32 id) {
    char **params = (char **)entry->b, *packed = NULL;
    size_t packed_bytes = 0, bytes = 0;
    for (char **extra = (char **)entry->c; !params && extra && *extra; extra += 2) {
        if (*extra == (char *)1) packed = extra[1];
        if (*extra == (char *)2) packed_bytes = *(size_t *)extra[1];
    }
    entry->a = id;
    entry->b = grid_of(layout, call);
    entry->c = 0;
    pthread_mutex_lock(&lock);
    const Kernel *kernel = kernels.values[entry->a];
    u64 start = position + sizeof *entry;
    for (int i = 0; params && kernel && i < kernel->count; i++) {
        write_at(start + kernel->spans[i][0], params[i], kernel->spans[i][1]);
        bytes = kernel->spans[i][0] + kernel->spans[i][1];
    }
    if (packed) write_at(start, packed, bytes = Py_MIN(packed_bytes, MAX_PARAM_BYTES));
    entry->bytes = (bytes + 7) / 8 * 8;
    append(entry);
    pthread_mutex_unlock(&lock);
}

/* Record work as it is queued. A sync is recorded only once it has succeeded. */
static void on_enter(const Layout *layout, const CallData *call, u32 kernel, u32 stack) {
    int kind = layout->kind, is_sync = kind >= SYNC_EVENT && kind <= SYNC_ALL;
    self.copy_blocks = 0;
    int is_work = kind <= MEMSET || kind == WAIT || kind == WAIT_ALL || kind == SIGNAL;
    if (self.own_since && is_work && !(self.is_probing && kind == KERNEL)) return;
    if (kind == ALLOC_ASYNC) return;  /* Its address is known only afterwards. */
    Entry entry = is_sync ? (Entry){0} : entry_for(layout, call);
    entry.stack = stack;
    if (kind == KERNEL) {
        record_kernel(&entry, layout, call, kernel ? kernel : kernel_id(entry.a, call->symbol));
        self.entered = entry.time;
        return;
    }
    if (kind == COPY) {
        entry.flags |= flags_of(entry.a, ask_about_address) & (TO_PINNED | TO_PAGEABLE);
        entry.flags |= flags_of(entry.b, ask_about_address) & (FROM_PINNED | FROM_PAGEABLE);
        int with_host = TO_PAGEABLE | TO_PINNED | FROM_PAGEABLE | FROM_PINNED;
        self.copy_blocks = entry.flags & (layout->stream < 0 ? with_host : TO_PAGEABLE);
    }
    pthread_mutex_lock(&lock);
    if ((is_sync || kind == COPY) && !self.own_since && !self.flags) look_at_uploads();
    if (kind == SYNC_ALL && layout->flags & IMPLIED) forget_uploads(0);  /* Memory is freed. */
    if (!is_sync && kind != UNLOAD) append(&entry);
    if (kind == COPY && entry.flags & FROM_PINNED && entry.c && !captures) {
        Upload *upload = &uploads[next_upload++ % UPLOADS];
        *upload = (Upload){entry.b, entry.c, 0, entry.stream, syncs, entry.time, entry.stack};
        upload->sum = sample(upload);
    }
    pthread_mutex_unlock(&lock);
    self.entered = now();
}

/* Count the calls since the last sync whose recording has slowed the job. Hold the lock.
 *
 * A sync of the only stream in use leaves the GPU idle, so those calls can hide their cost in no
 * wait but the ones among them. */
static void count_exposed(const Entry *sync) {
    u64 calls = totals.entries - at_last_sync.entries;
    u64 hidden = (totals.waited - at_last_sync.waited) / CALL_NS;
    int drains = sync->kind == SYNC_ALL || sync->stream == last_stream;
    if (drains && totals.switches == at_last_sync.switches && calls > hidden)
        totals.exposed += calls - hidden;
    at_last_sync = totals;
}

/* Keep the native callers of a stack's first poll. They show whether an allocator made it. */
static void note_callers(u32 id) {
    Stack *stack = stacks.values[id];
    if (!stack || __atomic_load_n(&stack->of_poll, __ATOMIC_ACQUIRE)) return;
    Callers *callers = malloc(sizeof *callers);
    if (!callers) return;
    callers->count = backtrace(callers->addresses, MAX_CALLERS);
    __atomic_store_n(&stack->of_poll, callers, __ATOMIC_RELEASE);
}

/* Record what is known only once a call has returned: a wait, a poll or a new address. */
static void on_success(const Layout *layout, const CallData *call) {
    int is_sync = layout->kind >= SYNC_EVENT && layout->kind <= SYNC_ALL;
    if (layout->kind <= MEMSET && !self.own_since && !self.copy_blocks) {
        u64 took = now() - self.entered;  /* A launch waits while the GPU's queue is full. */
        if (took > LAUNCH_NS) __atomic_add_fetch(&totals.waited, took - LAUNCH_NS, __ATOMIC_RELAXED);
    }
    if (layout->kind == ALLOC_ASYNC) {
        Entry entry = entry_for(layout, call);
        entry.a = word((const char *)entry.a, 0);
        entry.flags |= OWN;  /* That keeps it out of patterns and totals. */
        pthread_mutex_lock(&lock);
        append(&entry);
        pthread_mutex_unlock(&lock);
    }
    if (!is_sync && !self.copy_blocks) return;
    if (self.own_since && !(layout->flags & (POLL | IMPLIED))) return;  /* It orders nothing. */
    if (self.own_since && layout->kind == SYNC_STREAM) return;  /* Nor do a replay's polls. */
    Entry entry = entry_for(layout, call);
    entry.kind = is_sync ? layout->kind : SYNC_STREAM;
    entry.c = now() - self.entered;
    pthread_mutex_lock(&lock);
    append(&entry);
    if (!self.own_since && !(entry.flags & (POLL | IMPLIED))) {
        __atomic_add_fetch(&totals.waited, entry.c, __ATOMIC_RELAXED);
        if (entry.kind != SYNC_EVENT) {
            count_exposed(&entry);
            forget_uploads(entry.kind == SYNC_ALL ? 0 : entry.stream);
        }
    }
    pthread_mutex_unlock(&lock);
    if (entry.flags & POLL) note_callers(entry.stack);
}

/* Log a call that is about to be made. For a launch, this gives the ids of its kernel and stack. */
static void log_call(const Layout *layout, const CallData *call, u32 *kernel, u32 *stack) {
    int kind = layout->kind, is_programs = !self.own_since || self.forward;  /* Or a replay's. */
    if (kind == KERNEL && is_programs)
        *kernel = kernel_id(word(call->params, layout->a), call->symbol);
    if ((kind == KERNEL || layout->flags & GRAPH) && is_programs)
        *stack = log_launch(layout, call, *kernel);
    else if ((kind == RECORD && layout->stream >= 0) || kind == SIGNAL)
        close_lane(handle_of(layout, call));
}

static void record_call(const Layout *layout, const CallData *call, u32 kernel, u32 stack) {
    int kind = layout->kind;
    if (kind == MAP || kind == DESTROY_STREAM || (kind == SYNC_ALL && layout->flags & IMPLIED))
        forget_answers();
    if (kind == MAP || kind == DESTROY_STREAM) return;
    if (!call->is_exit) on_enter(layout, call, kernel, stack);
    else if (!*call->result) on_success(layout, call);
}

static void on_call(void *user, int domain, u32 id, const CallData *call) {
    if (id >= CALL_IDS || self.is_marking) return;
    if (self.forward && forwarded[id]) self.forward(user, domain, id, call);
    const Layout *layout = &layouts[id];
    int kind = layout->kind;
    u32 kernel = 0, stack = 0;
    if (call->is_exit && *call->result && launch_log) log_error(*call->result);
    if (!call->is_exit && logging.is_on && !captures && call->context == logging.context)
        log_call(layout, call, &kernel, &stack);
    if (is_on && kind) record_call(layout, call, kernel, stack);
    /* This comes last, since asking about a stream ends its capture, even in the closing call. */
    if (!call->is_exit && (kind == UNLOAD || kind == CAPTURE_BEGIN || kind == CAPTURE_END)) {
        pthread_mutex_lock(&lock);
        epoch += kind == UNLOAD;
        captures += (kind == CAPTURE_BEGIN) - (kind == CAPTURE_END && captures);
        pthread_mutex_unlock(&lock);
    }
}

/* What follows is called from Python, and _recorder.pyi describes it. */

static PyObject *describe(PyObject *module, PyObject *args) {
    Layout layout;
    unsigned id;
    if (!PyArg_ParseTuple(args, "Iiiiiiii", &id, &layout.kind, &layout.flags, &layout.stream,
                          &layout.a, &layout.b, &layout.c, &layout.unit)) return NULL;
    if (id < CALL_IDS) layouts[id] = layout;
    Py_RETURN_NONE;
}

static PyObject *turn(PyObject *module, PyObject *args) {
    int records, logs;
    if (!PyArg_ParseTuple(args, "pp", &records, &logs)) return NULL;
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    if (driver && !pointer_attribute) {
        function_param = dlsym(driver, "cuFuncGetParamInfo");
        kernel_param = dlsym(driver, "cuKernelGetParamInfo");
        stream_flags = dlsym(driver, "cuStreamGetFlags");
        is_capturing = dlsym(driver, "cuStreamIsCapturing");
        write_value = dlsym(driver, "cuStreamWriteValue64_v2");
        pointer_attribute = dlsym(driver, "cuPointerGetAttribute");
    }
    pthread_mutex_lock(&lock);
    is_on = records;
    logging.is_on = logs && is_capturing && write_value;
    if (launch_log && !logging.is_on) launch_log->first = launch_log->count + 1;
    epoch++;
    generation++;
    captures = last_stream = 0;
    forget_uploads(0);
    pthread_mutex_unlock(&lock);
    return PyBool_FromLong(function_param && kernel_param);
}

static PyObject *open_log(PyObject *module, PyObject *args) {
    unsigned long long on_host, on_device, context;
    if (!PyArg_ParseTuple(args, "KKK", &on_host, &on_device, &context)) return NULL;
    pthread_mutex_lock(&lock);
    launch_log = (Log *)on_host;
    logging.on_device = on_device, logging.context = context;
    logging.serial++, logging.turns++;
    logging.text_end = logging.stride = 1;
    logging.lane_count = 0;
    pthread_mutex_unlock(&lock);
    Py_RETURN_NONE;
}

static PyObject *close_log(PyObject *module, PyObject *unused) {
    int has_arrived = 1;
    pthread_mutex_lock(&lock);
    for (u32 i = 0; launch_log && i < logging.lane_count; i++)
        has_arrived &= launch_log->reached[i] == logging.lanes[i].marker;
    launch_log = NULL;
    pthread_mutex_unlock(&lock);
    return PyBool_FromLong(has_arrived);
}

static PyObject *begin_turn(PyObject *module, PyObject *args) {
    unsigned long long serial, stride;
    PyObject *is_suspect;
    if (!PyArg_ParseTuple(args, "KKO", &serial, &stride, &is_suspect)) return NULL;
    pthread_mutex_lock(&lock);
    logging.turn = serial, logging.stride = Py_MAX(stride, 1), logging.turns++;
    u32 count = kernels.count;
    pthread_mutex_unlock(&lock);
    while (judged_kernels < count) {
        Kernel *kernel = kernels.values[kernel_ids[judged_kernels++]];
        PyObject *verdict = PyObject_CallFunction(is_suspect, "y", kernel->name);
        if (!verdict) return NULL;
        kernel->is_suspect = verdict == Py_True;
        Py_DECREF(verdict);
    }
    Py_RETURN_NONE;
}

static PyObject *follow_autograd(PyObject *module, PyObject *args) {
    unsigned long long next_number, tls_module, offset, number_offset;
    if (!PyArg_ParseTuple(args, "KKKK", &next_number, &tls_module, &offset, &number_offset))
        return NULL;
    autograd.next_number = (void *)next_number;
    autograd.module_and_offset[1] = offset, autograd.number_offset = number_offset;
    __atomic_store_n(autograd.module_and_offset, tls_module, __ATOMIC_RELEASE);
    Py_RETURN_NONE;
}

static PyObject *note_override(PyObject *module, PyObject *code) {
    if (!override_code) override_code = Py_NewRef(code);
    Py_RETURN_NONE;
}

static PyObject *forward(PyObject *module, PyObject *args) {
    unsigned long long callback;
    const char *ids;
    Py_ssize_t count;
    if (!PyArg_ParseTuple(args, "Ky#", &callback, &ids, &count)) return NULL;
    memcpy(forwarded, ids, Py_MIN(count, CALL_IDS));
    self.forward = (void *)callback;
    Py_RETURN_NONE;
}

static PyObject *own_work(PyObject *module, PyObject *is_own) {
    u64 since = self.own_since;
    self.own_since = is_own != Py_True ? 0 : since ? since : now();
    if (since && !self.own_since && is_on) {
        pthread_mutex_lock(&lock);
        append(&(Entry){.kind = OWN_WORK, .flags = OWN, .a = since});
        pthread_mutex_unlock(&lock);
    }
    return PyBool_FromLong(since != 0);
}

static PyObject *probe(PyObject *module, PyObject *is_probing) {
    self.is_probing = is_probing == Py_True;
    return PyLong_FromUnsignedLongLong(__atomic_load_n(&position, __ATOMIC_RELAXED));
}

static PyObject *note_host_access(PyObject *module, PyObject *args) {
    unsigned long long address, bytes;
    int kind, is_sure;
    if (!PyArg_ParseTuple(args, "iKKp", &kind, &address, &bytes, &is_sure)) return NULL;
    if (!is_on || self.own_since || !(ask_about_address(address) & TO_PINNED)) Py_RETURN_FALSE;
    pthread_mutex_lock(&lock);
    append(&(Entry){.kind = kind, .a = address, .b = is_sure, .c = bytes});
    pthread_mutex_unlock(&lock);
    Py_RETURN_TRUE;
}

static PyObject *mark(PyObject *module, PyObject *args) {
    unsigned long long loop, serial;
    int kind;
    if (!PyArg_ParseTuple(args, "iKK", &kind, &loop, &serial)) return NULL;
    pthread_mutex_lock(&lock);
    look_at_uploads();
    if (kind == CHECK) forget_uploads(0);  /* Replays write to their sources. */
    u64 before = position;
    salt = mix(0, loop);
    is_first_step = kind == STEP_START && note_pattern(0);
    append(&(Entry){.kind = kind, .flags = kind == CHECK ? OWN : 0, .a = serial});
    __typeof__(totals) copy = totals;
    pthread_mutex_unlock(&lock);
    return Py_BuildValue("KKKKKKKKKK", before, copy.entries, copy.new_pairs, copy.switches,
                         copy.downloads, copy.changes, copy.waited, copy.exposed, copy.questions,
                         copy.backward_graphs);
}

static PyObject *read_from(PyObject *module, PyObject *start) {
    u64 from = PyLong_AsUnsignedLongLong(start), to = __atomic_load_n(&position, __ATOMIC_RELAXED);
    if (PyErr_Occurred()) return NULL;
    if (to - from > RING_BYTES) Py_RETURN_NONE;
    PyObject *log = PyBytes_FromStringAndSize(NULL, to - from);
    if (!log) return NULL;
    size_t first = Py_MIN(to - from, RING_BYTES - from % RING_BYTES);
    pthread_mutex_lock(&lock);
    int is_whole = position - from <= RING_BYTES;
    memcpy(PyBytes_AS_STRING(log), ring + from % RING_BYTES, first);
    memcpy(PyBytes_AS_STRING(log) + first, ring, to - from - first);
    pthread_mutex_unlock(&lock);
    if (is_whole) return log;
    Py_DECREF(log);
    Py_RETURN_NONE;
}

static PyObject *as_string(Text text) {
    return PyUnicode_FromKindAndData(text.kind, text.data, text.data ? text.length : 0);
}

static PyObject *stack(PyObject *module, PyObject *id) {
    const Stack *found = stacks.values[PyLong_AsUnsignedLongMask(id) % SLOTS];
    PyObject *frames = PyErr_Occurred() ? NULL : PyList_New(0);
    for (int i = 0; frames && found && i < found->depth; i++) {
        const Line *line = lines.values[found->lines[i]];
        if (!line) continue;
        PyObject *frame = Py_BuildValue("NiN", as_string(line->file), line->line,
                                        as_string(line->function));
        if (!frame || PyList_Append(frames, frame)) Py_CLEAR(frames);
        Py_XDECREF(frame);
    }
    return frames;
}

static PyObject *callers_of_poll(PyObject *module, PyObject *id) {
    const Stack *found = stacks.values[PyLong_AsUnsignedLongMask(id) % SLOTS];
    const Callers *callers = found ? __atomic_load_n(&found->of_poll, __ATOMIC_ACQUIRE) : NULL;
    if (PyErr_Occurred()) return NULL;
    return PyBytes_FromStringAndSize(callers ? (const char *)callers->addresses : "",
                                     callers ? callers->count * sizeof(void *) : 0);
}

static PyObject *kernel(PyObject *module, PyObject *id) {
    const Kernel *found = kernels.values[PyLong_AsUnsignedLongMask(id) % SLOTS];
    if (PyErr_Occurred()) return NULL;
    return Py_BuildValue("yy#", found ? found->name : "", found ? (char *)found->spans : "",
                         (Py_ssize_t)(found ? found->count * sizeof *found->spans : 0));
}

/* Stop recording in a forked child, where a thread that no longer exists may hold the lock. */
static void after_fork(void) {
    is_on = logging.is_on = 0;
    launch_log = NULL;
    pthread_mutex_init(&lock, NULL);
}

static PyMethodDef methods[] = {
    {"describe", describe, METH_VARARGS, NULL}, {"turn", turn, METH_VARARGS, NULL},
    {"forward", forward, METH_VARARGS, NULL},   {"own_work", own_work, METH_O, NULL},
    {"note_host_access", note_host_access, METH_VARARGS, NULL},
    {"mark", mark, METH_VARARGS, NULL},         {"read", read_from, METH_O, NULL},
    {"stack", stack, METH_O, NULL},             {"kernel", kernel, METH_O, NULL},
    {"probe", probe, METH_O, NULL},             {"callers_of_poll", callers_of_poll, METH_O, NULL},
    {"open_log", open_log, METH_VARARGS, NULL}, {"close_log", close_log, METH_NOARGS, NULL},
    {"begin_turn", begin_turn, METH_VARARGS, NULL},
    {"note_override", note_override, METH_O, NULL},
    {"follow_autograd", follow_autograd, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

PyMODINIT_FUNC PyInit__recorder(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_recorder", .m_size = -1,
                                     .m_methods = methods};
    PyObject *module = PyModule_Create(&definition), *address = PyLong_FromVoidPtr(on_call);
    if (module && PyModule_AddObjectRef(module, "CALLBACK", address)) Py_CLEAR(module);
    Py_XDECREF(address);
    void *caller;
    backtrace(&caller, 1);  /* Its first call loads a library, which a callback must not do. */
    pthread_atfork(NULL, NULL, after_fork);
    return module;
}
