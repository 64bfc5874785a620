"""What a generator needs the compiler for."""
