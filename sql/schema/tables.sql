-- What every topic's tables share.
--
-- No table has a foreign key. An uncommitted child row would block the workers, so the functions keep
-- references whole instead. A column named owner holds a key of the table owners, which is '' for a built-in.

-- One counter orders agents, tasks and stop requests against each other.
CREATE SEQUENCE ticks;
