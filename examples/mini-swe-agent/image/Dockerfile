FROM python:3.11-slim
RUN pip install --no-cache-dir mini-swe-agent==2.4.6
