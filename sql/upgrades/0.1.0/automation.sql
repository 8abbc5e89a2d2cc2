ALTER TABLE automation_errors ADD id uuid PRIMARY KEY DEFAULT gen_random_uuid(), ADD quoted_user_id text;
ALTER TABLE fired_rows ADD columns jsonb;
