-- A chat back end in four functions. Each acts for the end user in agents.user_id.

SELECT agents.define_agent('librarian', '{
    "description": "Works out a reading list, and asks the user what it needs to know.",
    "instructions": "Ask the user one question about their taste, then recommend three books.",
    "tools": ["ask_user"]}');

SELECT agents.define_agent('front_desk', '{
    "instructions": "You are in a chat. Hand each request for books to a librarian with spawn_subagent, and say that you did. Do not wait: you get another turn when it is done, in which you pass on its list.",
    "tools": ["spawn_subagent"], "can_spawn": ["librarian"], "wake_on_reply": true}');

-- One chat for each user, with 50 cents a day for it and all its sub-agents.
CREATE FUNCTION my_chat() RETURNS uuid LANGUAGE plpgsql AS $$
BEGIN
    IF agents.current_end_user() IS NULL THEN
        RAISE 'set agents.user_id first';
    END IF;
    RETURN agents.spawn_agent(definition => 'front_desk', idempotency_key => 'chat', budget_usd => 0.50,
                              options => '{"budget_period": "day"}');
END $$;

-- What the user types answers the oldest open question, or else is a new message.
CREATE FUNCTION say(words text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    chat uuid := my_chat();
    question uuid := (SELECT id FROM agents.questions WHERE chat_id = chat ORDER BY created_at LIMIT 1);
BEGIN
    IF question IS NULL THEN
        PERFORM agents.send_text(chat, words);
    ELSE
        PERFORM agents.answer(question, words);
    END IF;
END $$;

CREATE FUNCTION chat_window() RETURNS TABLE (role text, kind text, text text) LANGUAGE plpgsql AS $$
DECLARE
    chat uuid := my_chat();
BEGIN
    RETURN QUERY SELECT m.role, m.kind, m.text FROM agents.chat_messages m WHERE m.chat_id = chat ORDER BY m.seq;
END $$;

CREATE FUNCTION is_working() RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    chat uuid := my_chat();
BEGIN
    RETURN EXISTS (SELECT FROM agents.tasks t WHERE t.chat_id = chat AND t.status IN ('pending', 'running'));
END $$;
