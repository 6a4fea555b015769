"""The five stages. They know no transport, so Faust and the embedded pipeline drive them alike."""
