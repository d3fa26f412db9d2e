"""The compiler's command line, called from Python."""
