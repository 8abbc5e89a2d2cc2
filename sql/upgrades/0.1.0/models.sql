CREATE TABLE model_changes (
    model text PRIMARY KEY,
    revision bigint NOT NULL DEFAULT nextval('ticks'),
    options jsonb NOT NULL
);
