# No image is published. Build one from deploy/Dockerfile, and name it here.
image: ""

# The names of Secrets that let the cluster pull it from a private registry.
imagePullSecrets: []

# The name of an existing service account for the pods, if not the namespace's default.
serviceAccount: ""

# Kafka's bootstrap servers, as HOST:PORT[,HOST:PORT...].
kafka: ""

# The name of a Secret, whose entries become environment variables. It must have GOALSTREAM_REDIS and GOALSTREAM_KEY, and
# may have others, such as GOALSTREAM_KAFKA_PASSWORD and GOALSTREAM_WEBHOOK.
secret: ""

# The name of a Secret with certificates, if there are any. Its files appear in /tls, for settings such as `kafka-ca`.
tlsSecret: ""

# Any that `goalstream worker --help` lists, such as `holdout: 0.1`. The workers and the API get the same.
settings: {}

topics:
  # Runs `goalstream topics create` before each install and upgrade. Existing topics are only checked.
  create: true
  partitions: 4
  replication: 3

worker:
  replicas: 2
  # Lets new workers replace ones that have other settings. Turn it on only for the upgrade that changes one.
  changeSettings: false
  resources:
    requests: {cpu: "1", memory: 1Gi}
    limits: {memory: 2Gi}
  # Adds workers while records wait in Kafka. It needs KEDA, and a Prometheus that scrapes the API's /metrics.
  scaleOnLag:
    enabled: false
    prometheus: ""
    # If that Prometheus scrapes several releases, the labels of this one's, such as service="search-api".
    selector: ""
    recordsPerWorker: 20000

api:
  replicas: 2
  resources:
    requests: {cpu: 500m, memory: 512Mi}
    limits: {memory: 1Gi}
