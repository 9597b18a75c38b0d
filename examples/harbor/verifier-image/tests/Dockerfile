FROM evalq-test:latest
COPY test.sh /tests/test.sh
RUN echo desserts > /expected.txt
