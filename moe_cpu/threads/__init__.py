"""Worker threads, threads that a host lends, and counting cores. They know nothing of experts."""
