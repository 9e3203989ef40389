"""How kernels are compiled and launched: devices, streams, array libraries and a program's steps."""
