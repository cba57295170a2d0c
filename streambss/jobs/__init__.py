"""Complete jobs on files and devices: reader, processors, writer, here or on Dask workers."""
