//! What a command's user is told of its denials, and of failures of its network that it can mend.
//! A refused lookup or connection has no room for a reason of its own.

use bellglass_core::text::printable_up_to;
use tokio::sync::broadcast::Receiver;
use tokio::sync::broadcast::error::RecvError;

/// So that a guest cannot bury its own output. The log has them all.
const MOST: usize = 20;
const LONGEST: usize = 1000;

/// The denials that one command's user has yet to be told of.
pub struct Denials {
    news: Receiver<String>,
    told: Vec<String>,
}

impl Denials {
    /// Follows the lines that the egress reports.
    pub fn new(news: Receiver<String>) -> Self {
        Self { news, told: Vec::new() }
    }

    /// Waits for the line about a new denial, until there are too many. Cancelling it loses none.
    pub async fn next(&mut self) -> Option<String> {
        while self.told.len() <= MOST {
            match self.news.recv().await {
                Ok(denial) if !self.told.contains(&denial) => {
                    let line = match self.told.len() {
                        MOST => "further denials are only in the audit log".into(),
                        _ => printable_up_to(&denial, LONGEST),
                    };
                    self.told.push(denial);
                    return Some(line);
                }
                Ok(_) | Err(RecvError::Lagged(_)) => {}
                Err(RecvError::Closed) => break,
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::broadcast;

    use super::*;

    async fn lines(room: usize, denials: impl IntoIterator<Item = String>) -> Vec<String> {
        let (sender, news) = broadcast::channel(room);
        denials.into_iter().for_each(|denial| _ = sender.send(denial));
        drop(sender);
        let (mut denials, mut lines) = (Denials::new(news), Vec::new());
        while let Some(line) = denials.next().await {
            lines.push(line);
        }
        lines
    }

    #[tokio::test]
    async fn each_is_told_once_as_text_even_after_some_were_missed() {
        let denials = ["missed", "a", "b\x1b[2J", "a", "c"].map(String::from);
        assert_eq!(lines(4, denials).await, ["a", "b", "c"]);
    }

    #[tokio::test]
    async fn a_flood_ends_by_saying_where_the_rest_are() {
        let lines = lines(64, (0..50).map(|number| number.to_string())).await;
        assert_eq!(lines[MOST - 1..], ["19", "further denials are only in the audit log"]);
    }
}
