-- The tables and questions that prompts are tuned on. An answer is right if it matches its pattern. A model wrote them.

CREATE TYPE genre AS ENUM ('crime', 'science', 'poetry');
CREATE TABLE authors (id int PRIMARY KEY, name text, born int);
CREATE TABLE books (id int PRIMARY KEY, title text, author_id int REFERENCES authors, genre genre, pages int);
CREATE TABLE loans (id int PRIMARY KEY, book_id int REFERENCES books, borrower text, lent_on date, returned_on date);
COMMENT ON COLUMN authors.born IS 'The year';
COMMENT ON COLUMN loans.returned_on IS 'NULL while the book is out';

INSERT INTO authors VALUES (1, 'Ines Falk', 1961), (2, 'Omar Reyes', 1948), (3, 'Wen Adler', 1983);
INSERT INTO books VALUES
    (1, 'Salt Road', 1, 'crime', 312), (2, 'Night Ferry', 1, 'crime', 287), (3, 'Small Orbits', 2, 'science', 544),
    (4, 'Tin Birds', 3, 'poetry', 86), (5, 'Cold Ledger', 1, 'crime', 401), (6, 'On Tides', 2, 'science', 198),
    (7, 'Late Frost', 1, 'poetry', 73);
INSERT INTO loans
SELECT n, 1 + n * n % 7, (ARRAY['Ada', 'Bo', 'Cy'])[1 + n % 3], date '2026-01-01' + n * 5,
       CASE WHEN n % 4 <> 0 THEN date '2026-01-15' + n * 5 END
FROM generate_series(1, 37) n;

INSERT INTO questions (question, pattern) VALUES
    ('How many books are there?', '7|seven'),
    ('Which book is the longest?', 'Small Orbits'),
    ('Who wrote Tin Birds?', 'Wen Adler'),
    ('How many loans are still out?', '9|nine'),
    ('How many pages do the crime books have in all?', '1,?000'),
    ('Which author has written the most books?', 'Ines Falk'),
    ('When was Omar Reyes born?', '1948'),
    ('How many times has Bo borrowed a book?', '13|thirteen');
