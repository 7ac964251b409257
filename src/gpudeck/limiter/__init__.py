"""The C library that holds a container to its share, and the files that it reads.

This package needs only the standard library, so that it works on a bare GPU machine.
"""
