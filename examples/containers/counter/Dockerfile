FROM evalq-test:latest
COPY counter.py /
CMD ["python3", "/counter.py"]
