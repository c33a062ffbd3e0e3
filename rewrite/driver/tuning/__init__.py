"""--tune and --min-speedup: the forms to try, and the race between them."""
