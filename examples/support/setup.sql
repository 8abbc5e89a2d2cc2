-- A shop's tables, and an agent that helps one customer at a time.

-- If you have a table of the same name, the rest must not touch it.
\set ON_ERROR_STOP on

CREATE TABLE orders (id int PRIMARY KEY, customer text NOT NULL, item text NOT NULL, usd numeric NOT NULL,
                     status text NOT NULL, address text NOT NULL);
INSERT INTO orders VALUES (1, 'customer-1', 'kettle', 24.50, 'delivered', '1 North Road'),
                          (2, 'customer-1', 'lamp', 60.00, 'packing', '1 North Road'),
                          (3, 'customer-2', 'desk', 310.00, 'packing', '2 South Road');

-- The agent's own privileges: it can read its customer's orders, and change only their address.
CREATE ROLE support_agents NOLOGIN;
SELECT agents.allow_lending('support_agents') \gset
GRANT SELECT, UPDATE (address) ON orders TO support_agents;
ALTER TABLE orders ENABLE ROW LEVEL SECURITY;
CREATE POLICY own ON orders TO support_agents USING (customer = (SELECT agents.current_end_user()));

CREATE FUNCTION my_orders() RETURNS SETOF orders LANGUAGE sql AS 'SELECT * FROM orders ORDER BY id';
COMMENT ON FUNCTION my_orders IS 'Lists the customer''s orders.';

CREATE FUNCTION change_address(order_id int, new_address text) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    UPDATE orders SET address = new_address WHERE id = order_id AND status = 'packing';
    RETURN CASE WHEN FOUND THEN 'changed' ELSE 'the customer has no such order that is still being packed' END;
END $$;
COMMENT ON FUNCTION change_address IS 'Changes where an order goes, if it has not left yet.';

-- An approved call runs as the table's owner, which bypasses row-level security. So it checks the customer itself.
CREATE FUNCTION refund(order_id int) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    UPDATE orders SET status = 'refunded' WHERE id = order_id AND customer = agents.current_end_user() AND status = 'delivered';
    RETURN CASE WHEN FOUND THEN 'refunded' ELSE 'the customer has no such order that was delivered' END;
END $$;
COMMENT ON FUNCTION refund IS 'Refunds a delivered order in full.';
REVOKE EXECUTE ON FUNCTION refund FROM PUBLIC;

SELECT agents.define_tool(name, jsonb_build_object('function', name)) FROM unnest('{my_orders,change_address,refund}'::text[]) name;
SELECT agents.define_agent('support', '{
    "instructions": "You help one customer of a shop with their orders. Look before you act, and be brief.",
    "tools": ["my_orders", "change_address", "refund", "ask_user"],
    "require_approval": ["refund"],
    "db_roles": ["support_agents"],
    "budget_usd": 0.25}');
