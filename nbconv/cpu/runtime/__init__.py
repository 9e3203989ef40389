"""How kernels are run: threads, tasks, scratch and a program's steps."""
