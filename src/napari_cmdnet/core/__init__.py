"""What every other package builds on: geometry, arrays, runs, files, progress and errors."""
