"""All Faust and Kafka code."""
