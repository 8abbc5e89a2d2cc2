-- The tables and questions that no prompt is tuned on. A model wrote them.

CREATE TYPE order_status AS ENUM ('open', 'shipped', 'cancelled');
CREATE TABLE customers (id int PRIMARY KEY, name text, city text);
CREATE TABLE products (id int PRIMARY KEY, name text, price numeric(8, 2), stock int);
CREATE TABLE orders (
    id int PRIMARY KEY, customer_id int REFERENCES customers, product_id int REFERENCES products,
    quantity int, status order_status, ordered_on date);
COMMENT ON COLUMN products.price IS 'In euros';
COMMENT ON COLUMN products.stock IS 'Units in the warehouse';

INSERT INTO customers VALUES
    (1, 'Mara Holt', 'Lyon'), (2, 'Jonas Veit', 'Graz'), (3, 'Priya Nair', 'Lyon'), (4, 'Tom Okafor', 'Leeds'),
    (5, 'Lena Brandt', 'Lyon'), (6, 'Yusuf Kaya', 'Porto'), (7, 'Elsa Lind', 'Lyon'), (8, 'Noor Haddad', 'Graz');
INSERT INTO products VALUES
    (1, 'Kettle', 34.50, 118), (2, 'Lamp', 62.25, 47), (3, 'Blender', 89.90, 0), (4, 'Doormat', 12.75, 260), (5, 'Toaster', 41.10, 73);
INSERT INTO orders
SELECT n, CASE WHEN n % 5 = 0 THEN 6 ELSE 1 + n % 8 END, 1 + n % 5, 1 + n % 4,
       (CASE WHEN n % 7 = 0 THEN 'cancelled' WHEN n > 41 THEN 'open' ELSE 'shipped' END)::order_status, date '2026-02-01' + n * 2
FROM generate_series(1, 53) n;

INSERT INTO questions (question, pattern) VALUES
    ('How many orders are there?', '53'),
    ('What is the most expensive product?', 'Blender'),
    ('In which city does Tom Okafor live?', 'Leeds'),
    ('How many customers live in Lyon?', '4|four'),
    ('What does the Lamp cost?', '62\.25'),
    ('How many orders were cancelled?', '7|seven'),
    ('How many units are in stock, over all products?', '498'),
    ('Which customer has placed the most orders?', 'Yusuf Kaya'),
    ('What is the average price of a product?', '48\.10*'),
    ('Who placed order 12?', 'Lena Brandt');
