FROM python:3.14-slim-bookworm
RUN pip install --no-cache-dir "mlflow[auth]==3.19.0" boto3 psycopg2-binary \
    && useradd --create-home --uid 1000 mlflow
COPY --chmod=644 auth.ini /etc/mlflow-auth.ini
USER 1000
WORKDIR /home/mlflow
