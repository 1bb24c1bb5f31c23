CREATE TABLE {schema}.idemkv_format (
    version    integer     NOT NULL,
    created_at timestamptz NOT NULL
);
INSERT INTO {schema}.idemkv_format VALUES (1, statement_timestamp());

-- The retentions that services have used, for Horizon.
CREATE TABLE {schema}.idemkv_retentions (
    retention_ns bigint      PRIMARY KEY,
    used_until   timestamptz NOT NULL
);

CREATE TABLE {schema}.idemkv_records (
    revision          bigint      NOT NULL, -- random, and new with each write
    created_at        timestamptz NOT NULL,
    updated_at        timestamptz NOT NULL,
    lease_until       timestamptz,          -- NULL once settled
    expires_at        timestamptz,          -- NULL for never
    lease_ns          bigint      NOT NULL,
    retention_ns      bigint      NOT NULL,
    attempt           integer     NOT NULL,
    state             smallint    NOT NULL, -- 1 in flight, 2 completed, 3 failed, 4 indeterminate
    no_result         boolean     NOT NULL,
    scope             bytea       NOT NULL,
    key               bytea       NOT NULL,
    operation         bytea,                -- here and below, empty is stored as NULL
    fingerprint       bytea       NOT NULL,
    fence             bytea       NOT NULL,
    request_id        bytea,
    later_request_ids bytea[],
    reference         bytea,
    checkpoint        bytea,
    result_type       bytea,
    result            bytea,
    PRIMARY KEY (key, scope)
) WITH (autovacuum_vacuum_scale_factor = 0.05);

-- Lookups read the few open records through the first index, so a claim writes to no other.
CREATE INDEX idemkv_records_open ON {schema}.idemkv_records (lease_until)
    WHERE lease_until IS NOT NULL;
CREATE INDEX idemkv_records_expiry ON {schema}.idemkv_records (expires_at)
    WHERE expires_at IS NOT NULL;
CREATE INDEX idemkv_records_reference ON {schema}.idemkv_records (reference)
    WHERE lease_until IS NULL AND reference IS NOT NULL;
CREATE INDEX idemkv_records_request_id ON {schema}.idemkv_records (request_id)
    WHERE lease_until IS NULL AND request_id IS NOT NULL;
CREATE INDEX idemkv_records_later_request_ids ON {schema}.idemkv_records USING gin (later_request_ids)
    WHERE later_request_ids IS NOT NULL;
