"""TLS and SASL, in the terms of each Kafka client."""

import ssl
from functools import cache
from typing import Any

from streams.errors import GoalstreamError
from streams.settings import KafkaSettings


def connection(settings: KafkaSettings) -> dict[str, Any]:
    """Options that aiokafka and kafka-python both take."""
    if not settings.servers or not all(server.rpartition(":")[2].isdecimal() for server in settings.servers):
        raise GoalstreamError("--kafka must be HOST:PORT[,HOST:PORT...]")
    options = {
        "bootstrap_servers": settings.servers,
        "client_id": "goalstream",
        "security_protocol": settings.kafka_security.upper(),
        "ssl_context": tls_context(settings),
    }
    if settings.uses_sasl:
        options |= {
            "sasl_mechanism": settings.kafka_sasl.upper(),
            "sasl_plain_username": settings.kafka_user,
            "sasl_plain_password": settings.kafka_password,
        }
    return options


@cache
def tls_context(settings: KafkaSettings) -> ssl.SSLContext | None:
    """It checks the broker's certificate and name."""
    if not settings.uses_tls:
        return None
    try:
        context = ssl.create_default_context(cafile=settings.kafka_ca or None)
        if settings.kafka_cert:
            context.load_cert_chain(settings.kafka_cert, settings.kafka_cert_key or None)
    except OSError as error:
        raise GoalstreamError(f"cannot load --kafka-ca, --kafka-cert or --kafka-cert-key: {error}") from None
    return context
