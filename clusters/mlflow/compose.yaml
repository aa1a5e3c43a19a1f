# MLflow with a login, on PostgreSQL and S3. Secrets come from the environment: see docs/deploy.md.
name: unlearn-mlflow

services:
  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_DB: mlflow
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, since the temporary server that sets the database up answers on the socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=mlflow]
      interval: 5s
      retries: 12

  mlflow:
    build: .
    restart: unless-stopped
    depends_on:
      postgres: {condition: service_healthy}
    command:
      - mlflow
      - server
      - --app-name=basic-auth
      - --backend-store-uri=postgresql+psycopg2:///mlflow
      - --artifacts-destination=s3://${BUCKET:?}/mlflow
      - --host=0.0.0.0  # inside the container; `ports` decides who can connect
      - --port=5000
      - --workers=1
    ports:
      - ${PRIVATE_IP:-127.0.0.1}:5000:5000
    environment:
      PGHOST: postgres
      PGUSER: mlflow
      PGPASSWORD: ${POSTGRES_PASSWORD:?}
      AWS_DEFAULT_REGION: ${AWS_REGION:?}
      MLFLOW_AUTH_CONFIG_PATH: /etc/mlflow-auth.ini
      MLFLOW_AUTH_ADMIN_PASSWORD: ${ADMIN_PASSWORD:?}
      MLFLOW_FLASK_SERVER_SECRET_KEY: ${COOKIE_KEY:?}
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"  # its processes take gigabytes, and sweeps need none
      MLFLOW_DISABLE_TELEMETRY: "true"
      MLFLOW_MODEL_CATALOG_URI: ""
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:5000/health')"]
      interval: 10s
      start_period: 2m

volumes:
  database:
