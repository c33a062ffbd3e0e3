"""--xla and --no-xla: hand the numeric parts of a finished model to XLA, or take compilation off."""
