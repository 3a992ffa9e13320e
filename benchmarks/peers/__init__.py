"""Other libraries, each called the fastest way known."""
