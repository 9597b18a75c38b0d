FROM evalq-test:latest
WORKDIR /srv
RUN echo 42 > price.txt
