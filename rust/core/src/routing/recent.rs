//! The prompts that a router has lately sent, as a radix tree of tokens.
//!
//! It answers two questions that the index cannot. Which workers were sent this prefix, although their
//! events do not show it yet? And where do many prompts part ways, as chats do after a shared header?

use std::collections::VecDeque;

use hashbrown::HashMap;

/// As `pack_tokens` writes it.
pub type Token = [u8; 4];

const MAX_BYTES: usize = 64 << 20;
const MAX_PROMPTS: usize = 8192;
/// A node, and its entry among the edges.
const NODE_BYTES: usize = 128;
const ROOT: usize = usize::MAX;
/// One conversation can branch in two at every turn, since a chat template may rewrite the end of the last
/// prompt. It takes a third branch to show that several conversations share a prefix.
const FORK_BRANCHES: u32 = 3;

/// The parent, the identity (adapter, salt and media) and the first token of a node.
type Edge = (usize, u64, Token);

#[derive(Default)]
struct Node {
    parent: usize,
    tokens: Box<[Token]>,
    children: u32,
    /// The remembered prompts that end here or further down. The node goes with the last of them.
    prompts: u32,
    /// The workers that are credited with some of those prompts, in order, and with how many.
    holders: Vec<(u32, u32)>,
    requests: FadingCount,
}

/// A count of requests in which older ones fade.
#[derive(Clone, Copy, Default)]
struct FadingCount {
    count: f64,
    as_of: u64,
}

impl FadingCount {
    fn with(self, ticket: u64, horizon: f64) -> Self {
        Self { count: self.count / (1.0 + (ticket - self.as_of) as f64 / horizon) + 1.0, as_of: ticket }
    }
}

struct Sent {
    identity: u64,
    end: usize,
    /// The worker that is credited with the prompt, until that is withdrawn.
    holder: Option<u32>,
    due: f64,
}

/// A prefix after which prompts have gone several ways.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fork {
    pub tokens: usize,
    pub branches: u32,
    /// The share of recent requests that began with it.
    pub share: f64,
}

#[derive(Default)]
pub struct RecentPrompts {
    nodes: Vec<Node>,
    free: Vec<usize>,
    edges: HashMap<Edge, usize>,
    bytes: usize,
    /// Oldest first. Each prompt has a ticket: a number that counts up from zero.
    sent: VecDeque<Sent>,
    first_ticket: u64,
    first_not_due: u64,
    requests: FadingCount,
}

impl RecentPrompts {
    /// Reports each worker with the tokens that it is credited with, shorter prefixes first, and returns the
    /// prompt's forks in the same order. A share is measured over about `horizon` requests.
    pub fn recall(
        &self,
        identity: u64,
        prompt: &[Token],
        horizon: f64,
        mut credit: impl FnMut(usize, usize),
    ) -> Vec<Fork> {
        let ticket = self.next_ticket();
        let (mut forks, mut depth) = (Vec::new(), 0);
        let mut next = self.child(ROOT, identity, prompt);
        while let Some(at) = next {
            let node = &self.nodes[at];
            let common = common_length(&node.tokens, &prompt[depth..]);
            depth += common;
            for &(worker, _) in &node.holders {
                credit(worker as usize, depth);
            }
            if common < node.tokens.len() {
                break;
            }
            next = self.child(at, identity, &prompt[depth..]);
            let is_new_branch = next.is_none() && depth < prompt.len();
            let branches = node.children + u32::from(is_new_branch);
            if branches >= FORK_BRANCHES {
                let count = |requests: FadingCount| requests.with(ticket, horizon).count;
                forks.push(Fork {
                    tokens: depth,
                    branches,
                    share: count(node.requests) / count(self.requests),
                });
            }
        }
        forks
    }

    /// Credits `worker` with the prompt, and returns its ticket. `due` must not be earlier than the last one.
    pub fn add(&mut self, identity: u64, prompt: &[Token], horizon: f64, worker: usize, due: f64) -> u64 {
        let (ticket, worker) = (self.next_ticket(), worker as u32);
        let (mut end, mut rest) = (ROOT, prompt);
        while !rest.is_empty() {
            end = match self.child(end, identity, rest) {
                Some(at) => self.split(at, identity, common_length(&self.nodes[at].tokens, rest)),
                None => self.attach(identity, Node { parent: end, tokens: rest.into(), ..Node::default() }),
            };
            let node = &mut self.nodes[end];
            rest = &rest[node.tokens.len()..];
            node.prompts += 1;
            node.requests = node.requests.with(ticket, horizon);
            match node.holders.binary_search_by_key(&worker, |holder| holder.0) {
                Ok(at) => node.holders[at].1 += 1,
                Err(at) => node.holders.insert(at, (worker, 1)),
            }
        }
        self.requests = self.requests.with(ticket, horizon);
        self.sent.push_back(Sent { identity, end, holder: Some(worker), due });
        while self.bytes > MAX_BYTES || self.sent.len() > MAX_PROMPTS {
            self.drop_oldest();
        }
        ticket
    }

    /// Withdraws the credits that have fallen due, but for those of the workers that `keeps` names.
    pub fn expire(&mut self, now: f64, keeps: impl Fn(usize) -> bool) {
        self.first_not_due = self.first_not_due.max(self.first_ticket);
        while let Some(sent) = self.sent.get((self.first_not_due - self.first_ticket) as usize)
            && sent.due <= now
        {
            if sent.holder.is_some_and(|worker| !keeps(worker as usize)) {
                self.withdraw(self.first_not_due);
            }
            self.first_not_due += 1;
        }
    }

    /// Takes a prompt's credit from its worker. The prompt still counts towards forks.
    pub fn withdraw(&mut self, ticket: u64) {
        let sent = ticket.checked_sub(self.first_ticket).and_then(|at| self.sent.get_mut(at as usize));
        let Some((worker, mut at)) = sent.and_then(|sent| Some((sent.holder.take()?, sent.end))) else {
            return;
        };
        while let Some(node) = self.nodes.get_mut(at) {
            let place = node.holders.partition_point(|holder| holder.0 < worker);
            node.holders[place].1 -= 1;
            if node.holders[place].1 == 0 {
                node.holders.remove(place);
            }
            at = node.parent;
        }
    }

    /// Withdraws every credit of the workers that `names` picks.
    pub fn withdraw_all(&mut self, names: impl Fn(usize) -> bool) {
        for at in 0..self.sent.len() {
            if self.sent[at].holder.is_some_and(|worker| names(worker as usize)) {
                self.withdraw(self.first_ticket + at as u64);
            }
        }
    }

    fn next_ticket(&self) -> u64 {
        self.first_ticket + self.sent.len() as u64
    }

    fn child(&self, parent: usize, identity: u64, rest: &[Token]) -> Option<usize> {
        self.edges.get(&(parent, identity, *rest.first()?)).copied()
    }

    /// Returns a node that ends after `length` of this one's tokens. The old number stays with the old end,
    /// since prompts and children refer to it.
    fn split(&mut self, at: usize, identity: u64, length: usize) -> usize {
        if length == self.nodes[at].tokens.len() {
            return at;
        }
        let tail = self.detach(at, identity);
        let head =
            Node { tokens: tail.tokens[..length].into(), children: 0, holders: tail.holders.clone(), ..tail };
        let head = self.attach(identity, head);
        self.free.push(at);
        self.attach(identity, Node { parent: head, tokens: tail.tokens[length..].into(), ..tail });
        head
    }

    /// Puts the node in the place that was freed last.
    fn attach(&mut self, identity: u64, node: Node) -> usize {
        let at = self.free.pop().unwrap_or_else(|| {
            self.nodes.push(Node::default());
            self.nodes.len() - 1
        });
        if let Some(parent) = self.nodes.get_mut(node.parent) {
            parent.children += 1;
        }
        self.edges.insert((node.parent, identity, node.tokens[0]), at);
        self.bytes += NODE_BYTES + size_of_val(&*node.tokens);
        self.nodes[at] = node;
        at
    }

    fn detach(&mut self, at: usize, identity: u64) -> Node {
        let node = std::mem::take(&mut self.nodes[at]);
        if let Some(parent) = self.nodes.get_mut(node.parent) {
            parent.children -= 1;
        }
        self.edges.remove(&(node.parent, identity, node.tokens[0]));
        self.bytes -= NODE_BYTES + size_of_val(&*node.tokens);
        node
    }

    fn drop_oldest(&mut self) {
        self.withdraw(self.first_ticket);
        let Sent { identity, end: mut at, .. } = self.sent.pop_front().expect("only prompts take up room");
        self.first_ticket += 1;
        while let Some(node) = self.nodes.get_mut(at) {
            let parent = node.parent;
            node.prompts -= 1;
            if node.prompts == 0 {
                debug_assert!(node.children == 0 && node.holders.is_empty());
                self.detach(at, identity);
                self.free.push(at);
            }
            at = parent;
        }
    }
}

fn common_length(left: &[Token], right: &[Token]) -> usize {
    const STRIDE: usize = 64; // Whole strides are compared as memory, which is many times faster.
    let strides = left.as_chunks::<STRIDE>().0.iter().zip(right.as_chunks::<STRIDE>().0);
    let start =
        STRIDE * strides.take_while(|(left, right)| left.as_flattened() == right.as_flattened()).count();
    start + left[start..].iter().zip(&right[start..]).take_while(|(left, right)| left == right).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tokens(ids: impl IntoIterator<Item = u32>) -> Vec<Token> {
        ids.into_iter().map(u32::to_le_bytes).collect()
    }

    fn forks(recent: &RecentPrompts, ids: &[u32]) -> Vec<usize> {
        let forks = recent.recall(0, &tokens(ids.iter().copied()), 64.0, |_, _| {});
        forks.iter().map(|fork| fork.tokens).collect()
    }

    #[test]
    fn credits_agree_with_a_plain_comparison() {
        let mut random = fastrand::Rng::with_seed(5);
        let mut recent = RecentPrompts::default();
        let mut credited: Vec<(u64, u64, usize, Vec<Token>)> = Vec::new();
        for now in 0..3 * MAX_PROMPTS {
            let prompt = tokens((0..random.usize(..150)).map(|_| u32::from(random.u8(..40) == 0)));
            let (identity, worker) = (random.u64(..2), random.usize(..4));
            recent.expire(now as f64, |_| false);
            credited.retain(|&(ticket, ..)| ticket + 20 > now as u64);
            let (mut found, mut expected) = ([0; 4], [0; 4]);
            recent.recall(identity, &prompt, 64.0, |worker, length| found[worker] = length);
            for (_, _, worker, earlier) in credited.iter().filter(|sent| sent.1 == identity) {
                let same = prompt.iter().zip(earlier).take_while(|(left, right)| left == right).count();
                expected[*worker] = same.max(expected[*worker]);
            }
            assert_eq!(found, expected);
            let ticket = recent.add(identity, &prompt, 64.0, worker, now as f64 + 20.0);
            if random.u8(..5) == 0 {
                recent.withdraw(ticket);
            } else {
                credited.push((ticket, identity, worker, prompt));
            }
        }
        while !recent.sent.is_empty() {
            recent.drop_oldest();
        }
        assert_eq!((recent.bytes, recent.edges.len(), recent.free.len()), (0, 0, recent.nodes.len()));
    }

    #[test]
    fn the_third_branch_makes_a_fork() {
        let mut recent = RecentPrompts::default();
        recent.add(0, &tokens([1, 2, 3]), 64.0, 0, 0.0);
        assert_eq!(forks(&recent, &[1, 2, 4]), [0; 0]);
        recent.add(0, &tokens([1, 2, 4]), 64.0, 0, 0.0);
        assert_eq!(forks(&recent, &[1, 2, 4, 6]), [0; 0]);
        assert_eq!(forks(&recent, &[1, 2, 5]), [2]);
    }

    #[test]
    fn the_oldest_prompts_make_room() {
        let mut recent = RecentPrompts::default();
        let prompts: Vec<_> = (0..4).map(|id| vec![[id; 4]; MAX_BYTES / 16]).collect();
        for prompt in &prompts {
            recent.add(0, prompt, 64.0, 0, 0.0);
        }
        let is_credited = |prompt: &Vec<Token>| {
            let mut found = false;
            recent.recall(0, prompt, 64.0, |_, _| found = true);
            found
        };
        assert_eq!(prompts.iter().map(is_credited).collect::<Vec<_>>(), [false, true, true, true]);
    }
}
