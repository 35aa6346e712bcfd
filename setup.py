"""Only the recorder is declared here. It is optional, so an install needs no compiler."""

from setuptools import Extension, setup

RECORDER = Extension("syncguard.cuda._recorder", ["syncguard/cuda/_recorder.c"], optional=True)

setup(ext_modules=[RECORDER])
