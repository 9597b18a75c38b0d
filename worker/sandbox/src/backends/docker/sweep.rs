//! Removes the containers, networks and volumes that other evalqs have left on this host.
//!
//! A container that runs ends with its owner. So what gets left is one that never started, an empty network or a volume.
//! An owner's death cannot be seen from another pid namespace, after a reboot or on macOS, and so its claim on those
//! also lapses by itself.

use std::collections::{HashMap, HashSet};

use bollard::models::ContainerSummaryStateEnum::{CREATED, DEAD, EXITED};
use bollard::query_parameters::{ListContainersOptions, ListNetworksOptions, ListVolumesOptions};
use futures::future::join_all;

use super::{Labels, OWNER_LABEL, START_BY_LABEL, container, network, owner, unreachable, volumes};
use crate::error::SandboxError;

pub async fn sweep(client: &bollard::Docker) -> Result<(), SandboxError> {
    let filters = Some(HashMap::from([("label".into(), vec![OWNER_LABEL.into()])]));

    let options = ListContainersOptions { all: true, filters: filters.clone(), ..Default::default() };
    let containers = client.list_containers(Some(options)).await.map_err(unreachable)?;
    let (left, kept): (Vec<_>, Vec<_>) = containers
        .into_iter()
        .partition(|it| is_orphaned(&it.labels, matches!(it.state, Some(CREATED | EXITED | DEAD))));
    join_all(left.into_iter().filter_map(|it| it.id).map(|id| container::remove(client.clone(), id))).await;

    let in_use: HashSet<_> = kept.into_iter().filter_map(|it| it.host_config?.network_mode).collect();
    for network in
        client.list_networks(Some(ListNetworksOptions { filters: filters.clone() })).await.map_err(unreachable)?
    {
        let is_idle = [&network.name, &network.id].into_iter().flatten().all(|it| !in_use.contains(it));
        if let Some(id) = network.id.filter(|_| is_orphaned(&network.labels, is_idle)) {
            network::remove(client.clone(), id).await;
        }
    }
    let listed = client.list_volumes(Some(ListVolumesOptions { filters })).await.map_err(unreachable)?;
    for volume in listed.volumes.into_iter().flatten() {
        // Docker keeps one that is in use. A single file outlives its volume for as long as it is mounted.
        if is_orphaned(&Some(volume.labels), true) {
            volumes::remove(client.clone(), volume.name).await;
        }
    }
    Ok(())
}

fn is_orphaned(labels: &Option<Labels>, is_idle: bool) -> bool {
    let label = |name| labels.as_ref()?.get(name);
    let start_by = label(START_BY_LABEL).and_then(|seconds| seconds.parse::<i64>().ok());
    let has_lapsed = start_by.is_some_and(|seconds| seconds < jiff::Timestamp::now().as_second());
    (is_idle && has_lapsed) || label(OWNER_LABEL).is_some_and(|owner| owner::is_dead(owner))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_claim_never_lapses_on_what_is_in_use() {
        let overdue = Some(Labels::from([(OWNER_LABEL.into(), "unknown".into()), (START_BY_LABEL.into(), "1".into())]));
        assert!(is_orphaned(&overdue, true) && !is_orphaned(&overdue, false));
    }
}
