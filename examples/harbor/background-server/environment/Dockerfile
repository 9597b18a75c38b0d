FROM evalq-test:latest
WORKDIR /app
RUN mkdir site && echo welcome > site/index.html
