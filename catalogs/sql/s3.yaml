# An Iceberg catalog in a SQL database, with tables behind Ceph's S3 gateway.
catalog:
  default:
    type: sql
    uri: "${DATABASE_URI}"
    warehouse: "${S3_WAREHOUSE}"
    s3.endpoint: "${S3_ENDPOINT}"
    s3.region: "${S3_REGION}"
    s3.access-key-id: "${S3_ACCESS_KEY}"
    s3.secret-access-key: "${S3_SECRET_KEY}"
    offload.ceph.conf: "${CEPH_CONF}"
    offload.ceph.user: "${CEPH_USER}"
    offload.ceph.keyring: "${CEPH_KEYRING}"
    offload.pool: "${POOL}"
