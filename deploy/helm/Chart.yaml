apiVersion: v2
name: goalstream
description: goalstream's workers and API, in front of your own Kafka and Redis
type: application
version: 0.1.0
appVersion: 0.1.0
