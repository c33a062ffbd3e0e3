"""One module for each thing that a user asks for: convert, export, compare or inspect."""
