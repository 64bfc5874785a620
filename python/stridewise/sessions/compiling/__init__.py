"""What a session needs the compiler for. A saved session runs without this package."""
