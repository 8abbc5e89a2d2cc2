//! A model whose replies the test chooses as the calls come, so that a story can be told in its own order.

use tokio::sync::watch;

use super::{Call, Reply};
use crate::promptly;

/// A call that waits for the test. If it is dropped unanswered, the caller gets a 400.
pub struct Question {
    pub call: Call,
    reply: watch::Sender<Option<Reply>>,
}

impl Question {
    pub fn answer(self, reply: Reply) {
        self.reply.send_replace(Some(reply));
    }
}

/// Stands for the model of one agent, which has one call open at a time. Clones share one state.
#[derive(Clone, Default)]
pub struct Puppet(watch::Sender<Option<Question>>);

impl Puppet {
    /// For a script to return: hands the call to the test.
    pub fn defer(&self, call: &Call) -> Reply {
        let (reply, promised) = watch::channel(None);
        self.0.send_replace(Some(Question { call: call.clone(), reply }));
        Reply { promised: Some(promised), ..Reply::default() }
    }

    /// Waits for a call, and leaves it open.
    pub async fn peek(&self) -> Call {
        let mut slot = self.0.subscribe();
        let open = promptly("the agent's next model call", slot.wait_for(Option::is_some)).await;
        open.expect("this puppet holds the sender").as_ref().expect("an open call").call.clone()
    }

    /// Waits for a call, and takes it, so that the next wait is for a later one.
    pub async fn take(&self) -> Question {
        self.peek().await;
        self.0.send_replace(None).expect("one test takes this puppet's calls")
    }
}
