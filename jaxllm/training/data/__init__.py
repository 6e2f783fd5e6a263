"""Reading examples from files, and packing them into rows."""
