"""One reader for each file format, and one for objects in memory. Each returns a `reion.io.dataset.Dataset`."""
