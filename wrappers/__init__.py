"""The C++ side of a compiled graph: its headers and runtime, and how they are built and cached."""
