"""A thin HTTP/1.1 client over httptools. It owns its sockets, so that it can time each read by the kernel's clock."""
