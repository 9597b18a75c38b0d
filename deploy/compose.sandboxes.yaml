# Lets workers start Docker sandboxes, as containers beside their own.
# Whoever controls a worker is then root on this host. Read "The Docker socket" in docs/deploy.md first.
services:
  worker:
    volumes: ["/var/run/docker.sock:/var/run/docker.sock"]
    group_add: ["${DOCKER_GID:?set it to the group id of /var/run/docker.sock}"]
