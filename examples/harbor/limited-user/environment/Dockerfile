FROM evalq-test:latest
RUN useradd --create-home builder
WORKDIR /home/builder
