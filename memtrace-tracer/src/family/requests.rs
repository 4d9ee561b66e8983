//! The requests that have not been answered yet, and the processes that each is waiting for.

use std::collections::BTreeMap;

use super::protocol::{Action, Answer, RequestId};
use crate::model::{AttachError, Pid, Policy};

/// The kernel reports the children of whatever is registered. So a second listing finds any that were
/// born between the first one and their parent's registration.
const LISTINGS: u8 = 2;

/// What a request waits for in each of its processes.
#[derive(Clone, Copy, Debug)]
pub(super) enum Awaited {
    Attach,
    Cleaning,
}

#[derive(Debug)]
enum Purpose {
    Trace { root: Pid, policy: Policy, listings_left: u8, is_listing: bool },
    Release,
}

#[derive(Debug, Default)]
pub(super) struct Requests(BTreeMap<RequestId, (Purpose, Vec<Pid>)>);

impl Requests {
    pub(super) fn add_trace(
        &mut self,
        id: RequestId,
        root: Pid,
        policy: Policy,
        with_children: bool,
    ) {
        let listings_left = if with_children { LISTINGS } else { 0 };
        let purpose = Purpose::Trace { root, policy, listings_left, is_listing: false };
        self.0.insert(id, (purpose, vec![root]));
    }

    pub(super) fn add_release(&mut self, id: RequestId, pids: Vec<Pid>) {
        self.0.insert(id, (Purpose::Release, pids));
    }

    /// Has a request wait for the descendants that were found for it. Returns its root and its policy.
    pub(super) fn on_listed(&mut self, id: RequestId, found: Vec<Pid>) -> Option<(Pid, Policy)> {
        let (Purpose::Trace { root, policy, is_listing, .. }, awaited) = self.0.get_mut(&id)?
        else {
            return None;
        };
        (*is_listing, *awaited) = (false, found);
        Some((*root, policy.clone()))
    }

    /// Answers the requests that wait for the attach of their root `pid`. Returns whether there were any.
    pub(super) fn fail(
        &mut self,
        pid: Pid,
        error: &AttachError,
        actions: &mut Vec<Action>,
    ) -> bool {
        let before = actions.len();
        let failed = self.0.extract_if(.., |_, (purpose, awaited)| {
            matches!(purpose, Purpose::Trace { root, .. } if *root == pid) && *awaited == [pid]
        });
        actions
            .extend(failed.map(|(id, _)| Action::Answer(id, Answer::Traced(Err(error.clone())))));
        actions.len() > before
    }

    /// Takes each request as far as it can go, given which processes are still pending.
    pub(super) fn advance(
        &mut self,
        is_pending: impl Fn(Pid, Awaited) -> bool,
        actions: &mut Vec<Action>,
    ) {
        self.0.retain(|&request, (purpose, awaited)| {
            let what = match purpose {
                Purpose::Trace { .. } => Awaited::Attach,
                Purpose::Release => Awaited::Cleaning,
            };
            while awaited.pop_if(|pid| !is_pending(*pid, what)).is_some() {}
            let answer = match purpose {
                _ if !awaited.is_empty() => return true,
                Purpose::Trace { is_listing: true, .. } => return true,
                Purpose::Trace { root, listings_left: left @ 1.., is_listing, .. } => {
                    (*left, *is_listing) = (*left - 1, true);
                    actions.push(Action::ListDescendants { request, root: *root });
                    return true;
                }
                Purpose::Trace { .. } => Answer::Traced(Ok(())),
                Purpose::Release => Answer::Released { was_traced: true },
            };
            actions.push(Action::Answer(request, answer));
            false
        });
    }
}
