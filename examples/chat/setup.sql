-- A bookshop, its assistant, and what the server asks of them. The server runs this at each start.

-- A superuser would see every customer's rows, so all that follows belongs to a role of its own.
DO $$
BEGIN
    IF to_regrole('bookshop') IS NULL THEN
        CREATE ROLE bookshop NOLOGIN IN ROLE agents_user;
        GRANT bookshop TO current_user;
    END IF;
END $$;
CREATE SCHEMA IF NOT EXISTS bookshop AUTHORIZATION bookshop;
SET LOCAL ROLE bookshop;
SET LOCAL search_path = bookshop, agents;

CREATE TABLE IF NOT EXISTS orders (id int PRIMARY KEY GENERATED ALWAYS AS IDENTITY, customer text NOT NULL, title text NOT NULL);

-- An edit makes a new chat, so this has the one that each customer is in now.
CREATE TABLE IF NOT EXISTS current_chats (customer text PRIMARY KEY, chat_id uuid NOT NULL);

CREATE OR REPLACE FUNCTION order_book(title text) RETURNS text LANGUAGE sql AS $$
    INSERT INTO orders (customer, title) VALUES (current_end_user(), title) RETURNING 'Ordered. The order number is ' || id
$$;
REVOKE EXECUTE ON FUNCTION order_book FROM PUBLIC;
SELECT define_tool('order_book', '{"function": "order_book", "description": "Orders one book for the customer."}');

SELECT define_agent('bookseller', '{
    "instructions": "You are a friendly bookseller, and know books and their authors well. Reply in one or two sentences. You may ask what the customer likes. When the customer asks to order a book, you must use the order_book tool, with the title of that book. Never say that you will order it without using the tool.",
    "tools": ["order_book", "ask_user", "withdraw_approval"],
    "require_approval": ["order_book"], "end_user_approves": true,
    "stream": true}');

-- Chats from an earlier start get the instructions above too.
SET LOCAL agents.all_users = on;
SELECT upgrade_agents('bookseller');

-- All chats go under this batch, so that together they spend at most 5 USD a day. It has no end user.
CREATE OR REPLACE FUNCTION shop() RETURNS uuid LANGUAGE plpgsql AS $$
DECLARE
    customer text := current_end_user();
    batch uuid;
BEGIN
    PERFORM set_config('agents.user_id', '', true);
    batch := spawn_agent(name => 'bookshop', idempotency_key => 'shop', budget_usd => 5, options => '{"budget_period": "day"}');
    PERFORM set_config('agents.user_id', customer, true);
    RETURN batch;
END $$;

-- The rest act for the customer in agents.user_id. A chat that has been purged counts as none.
CREATE OR REPLACE FUNCTION my_chat() RETURNS uuid LANGUAGE sql STABLE AS $$
    SELECT a.id FROM current_chats c JOIN agents.agents a ON a.id = c.chat_id WHERE c.customer = current_end_user()
$$;

CREATE OR REPLACE FUNCTION move_to(chat uuid) RETURNS uuid LANGUAGE sql AS $$
    INSERT INTO current_chats VALUES (current_end_user(), chat) ON CONFLICT (customer) DO UPDATE SET chat_id = chat RETURNING chat_id
$$;

CREATE OR REPLACE FUNCTION say(words text, files uuid[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    chat uuid;
BEGIN
    -- Two first messages at once must not begin two chats.
    PERFORM pg_advisory_xact_lock(hashtext(current_end_user()));
    chat := my_chat();
    IF chat IS NULL THEN
        chat := move_to(spawn_agent(definition => 'bookseller', parent_id => shop(), budget_usd => 0.50));
    END IF;
    PERFORM send_text(chat, words, files);
END $$;

CREATE OR REPLACE FUNCTION stop() RETURNS void LANGUAGE sql AS $$
    SELECT cancel_agent(chat) FROM my_chat() chat WHERE chat IS NOT NULL
$$;

CREATE OR REPLACE FUNCTION edit(message uuid, words text) RETURNS void LANGUAGE sql AS $$
    SELECT stop();
    SELECT move_to((fork_agent(my_chat(), '{}', before_message_id => message))[1]);
    SELECT send_text(my_chat(), words, (SELECT m.attachments FROM messages m WHERE m.id = message));
$$;

CREATE OR REPLACE FUNCTION try_again(message uuid) RETURNS void LANGUAGE sql AS $$
    SELECT stop();
    SELECT move_to((fork_agent(my_chat(), NULL, before_message_id => message))[1]);
$$;

CREATE OR REPLACE FUNCTION start_again() RETURNS void LANGUAGE sql AS $$
    SELECT stop();
    DELETE FROM current_chats WHERE customer = current_end_user();
$$;

-- The messages whose reply waits for the customer. A question or an approval shows just before its agent goes to
-- sleep, and no change follows that, so the agent's status alone would leave the page looking busy.
CREATE OR REPLACE FUNCTION paused_messages(chat uuid) RETURNS uuid[] LANGUAGE sql STABLE AS $$
    SELECT ARRAY(SELECT q.trigger_message_id FROM questions q WHERE q.chat_id = chat
                 UNION ALL SELECT a.trigger_message_id FROM approvals a WHERE a.chat_id = chat)
$$;

CREATE OR REPLACE FUNCTION draft() RETURNS text LANGUAGE sql STABLE AS $$
    SELECT d.text FROM reply_drafts d WHERE d.agent_id = (SELECT my_chat()) AND d.tool IS NULL AND d.message_id <> ALL (paused_messages(d.agent_id))
$$;

-- All that the page shows. It is read in one snapshot, so a reply is either the draft or a line, and never both.
CREATE OR REPLACE FUNCTION chat_window() RETURNS jsonb LANGUAGE plpgsql STABLE SET jit = off AS $$
DECLARE
    chat uuid := my_chat();
    waiting uuid[] := ARRAY(SELECT q.id FROM questions q WHERE q.chat_id = chat UNION ALL SELECT a.id FROM approvals a WHERE a.chat_id = chat);
BEGIN
    RETURN jsonb_build_object(
        'draft', draft(),
        'is_working', EXISTS (SELECT FROM agents.agents a WHERE a.id = chat AND (
            a.status IN ('pending', 'running') OR a.waiting_for IN ('provider', 'budget')))
            AND EXISTS (SELECT FROM tasks t WHERE t.agent_id = chat AND t.status IN ('pending', 'running', 'waiting')
                                              AND t.trigger_message_id <> ALL ((SELECT paused_messages(chat))::uuid[])),
        'lines', (SELECT coalesce(jsonb_agg(jsonb_build_object(
                      'id', m.id, 'role', m.role, 'kind', m.kind, 'text', m.text, 'is_open', m.id = ANY (waiting),
                      'is_stopped', m.content -> 'stopped', 'title', m.content -> 'title',
                      'files', ARRAY(SELECT jsonb_build_object('id', f.id, 'name', f.name, 'media_type', f.media_type)
                                     FROM attachments f WHERE f.id = ANY (m.attachments))) ORDER BY m.seq), '[]')
                  FROM (SELECT * FROM chat_messages m WHERE m.chat_id = chat ORDER BY m.seq DESC LIMIT 200) m));
END $$;
