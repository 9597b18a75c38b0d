"""Notes each connection to port 7000 in /visits."""

import socket

with socket.create_server(("", 7000)) as server, open("/visits", "a", buffering=1) as visits:
    while True:
        with server.accept()[0] as visitor:
            visits.write("visit\n")
            visitor.sendall(b"noted\n")
