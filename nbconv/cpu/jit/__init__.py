"""How Python becomes machine code: the target, vectors, records, compiling and the disk cache."""
