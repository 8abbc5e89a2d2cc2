//! A person at the dashboard, with plain HTTP in place of a browser.

use reqwest::header::HeaderMap;

use crate::{Postgres, Worker, WorkerOptions, http};

pub const PASSWORD: &str = "correct horse ﬁve";

pub async fn give_password(db: &Postgres, role: &str) {
    db.superuser().await.execute(&format!("ALTER ROLE {role} PASSWORD '{PASSWORD}'")).await;
}

/// A worker with a dashboard, and the dashboard's URL.
pub async fn serve(worker: WorkerOptions) -> (Worker, String) {
    let worker = worker.flag("--dashboard", "127.0.0.1:0").start().await;
    let url = worker.log().split_once("the dashboard is at ").unwrap().1.lines().next().unwrap().to_owned();
    (worker, url)
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: String,
}

impl Answer {
    #[track_caller]
    pub fn is(self, status: u16) -> Answer {
        assert_eq!(self.status, status, "{}", self.text());
        self
    }

    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    /// What a reader sees, on one line.
    pub fn text(&self) -> String {
        let parts = self.body.split('<').map(|part| part.split_once('>').map_or(part, |(_, text)| text));
        let text = parts.flat_map(str::split_whitespace).collect::<Vec<_>>().join(" ");
        text.replace("&lt;", "<").replace("&gt;", ">").replace("&quot;", "\"").replace("&amp;", "&")
    }

    #[track_caller]
    pub fn shows(self, phrases: &[&str]) -> Answer {
        let text = self.text();
        phrases.iter().for_each(|phrase| assert!(text.contains(phrase), "no {phrase:?} in {text}"));
        self
    }

    /// What follows each `opening`, up to the next quote.
    pub fn after(&self, opening: &str) -> Vec<String> {
        self.body
            .split(opening)
            .skip(1)
            .map(|rest| rest.split('"').next().unwrap().replace("&amp;", "&"))
            .collect()
    }

    /// The agents that have a row, in order.
    pub fn agents(&self) -> Vec<String> {
        self.after("id=\"agent-")
    }

    pub fn next_page(&self) -> Option<String> {
        self.after("rel=\"next\" href=\"").pop()
    }
}

#[derive(Clone)]
pub struct Visitor {
    client: reqwest::Client,
    url: String,
    pub cookie: String,
    pub token: String,
}

impl Visitor {
    pub fn stranger(url: &str) -> Visitor {
        // That one follows redirects, but making it sets up what any client needs.
        http();
        let client = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
        Visitor {
            client: client.build().unwrap(),
            url: url.to_owned(),
            cookie: String::new(),
            token: String::new(),
        }
    }

    pub async fn logged_in(url: &str, role: &str) -> Visitor {
        let mut visitor = Visitor::stranger(url);
        let answer = visitor.try_login(role, PASSWORD).await.is(303);
        visitor.cookie = answer.header("set-cookie").split(';').next().unwrap().to_owned();
        visitor.token = visitor.page("/inbox").await.after("name=\"csrf\" value=\"").remove(0);
        visitor
    }

    pub async fn try_login(&self, role: &str, password: &str) -> Answer {
        self.post("/login", &[("role", role), ("password", password)]).await
    }

    pub async fn get(&self, path: &str) -> Answer {
        self.send(self.client.get(format!("{}{path}", self.url))).await
    }

    pub async fn page(&self, path: &str) -> Answer {
        self.get(path).await.is(200)
    }

    /// Sends a form as one of the dashboard's pages would.
    pub async fn post(&self, path: &str, fields: &[(&str, &str)]) -> Answer {
        self.post_with(&[("origin", &self.url)], path, fields).await
    }

    pub async fn post_with(&self, headers: &[(&str, &str)], path: &str, fields: &[(&str, &str)]) -> Answer {
        let form =
            reqwest::Url::parse_with_params(&self.url, [fields, &[("csrf", &self.token)]].concat()).unwrap();
        let post = self.client.post(format!("{}{path}", self.url)).body(form.query().unwrap().to_owned());
        let post = post.header("content-type", "application/x-www-form-urlencoded");
        self.send(headers.iter().fold(post, |post, (name, value)| post.header(*name, *value))).await
    }

    async fn send(&self, request: reqwest::RequestBuilder) -> Answer {
        let answer = request.header("cookie", &self.cookie).send().await.unwrap();
        Answer {
            status: answer.status().as_u16(),
            headers: answer.headers().clone(),
            body: answer.text().await.unwrap(),
        }
    }
}
