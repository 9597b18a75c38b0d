services:
  main:
    environment:
      - CATALOGUE=http://catalogue:8000
    depends_on:
      catalogue:
        condition: service_healthy
  catalogue:
    build: ./catalogue
    command: python3 -m http.server 8000
    expose: ["8000"]
    mem_limit: 256m
    healthcheck:
      test: ["CMD", "bash", "-c", "echo > /dev/tcp/127.0.0.1/8000"]
      interval: 1s
      timeout: 2s
      retries: 20
