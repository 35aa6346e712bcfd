"""Keeps a retry's process from changing anything outside its own folder, or outliving the job.

The kernel enforces this, through `seccomp` and either `landlock` or `supervisor`. On top of that,
`overlay` and `stand_ins` let ordinary writes seem to succeed, so that the step still runs.

These modules are in force before torch or any of the user's code is imported. They therefore
import nothing of SyncGuard but one another, by relative name.
"""
