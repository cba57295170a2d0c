"""A job in real time: a live source, separated or cleaned, into files, speakers and LSL."""
