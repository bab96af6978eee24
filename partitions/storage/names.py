"""What lies at the top of a data directory."""

LOCK = "lock"
MARKS = "marks"
METASTORE = "metastore.db"
REPLICAS = "replicas"
