//! How much throughput a traced service lost, given its rate in each bucket.

use super::load::BUCKET;

/// The number of buckets in the ten seconds over which the budget must hold.
const WINDOW: usize = (10_000 / BUCKET.as_millis()) as usize;

/// The share of its throughput that the service lost in every window of ten seconds, in order.
///
/// The machine's speed is taken to drift in a straight line, from the middle of the untraced
/// buckets `before` to the middle of those `after`.
pub(super) fn by_window(before: &[f64], traced: &[f64], after: &[f64]) -> Vec<f64> {
    let distance = (before.len() + after.len()) as f64 / 2.0 + traced.len() as f64;
    let slope = (mean(after) - mean(before)) / distance;
    let loss = |(start, window)| {
        let middle = (before.len() + WINDOW) as f64 / 2.0 + start as f64;
        1.0 - mean(window) / (mean(before) + slope * middle)
    };
    traced.windows(WINDOW).enumerate().map(loss).collect()
}

pub(super) fn mean(rates: &[f64]) -> f64 {
    rates.iter().sum::<f64>() / rates.len() as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steady_drift_is_no_loss() {
        let rates: Vec<f64> = (0..270).map(|bucket| f64::from(1000 - bucket)).collect();
        let losses = by_window(&rates[..30], &rates[30..230], &rates[230..]);
        assert!(losses.iter().all(|loss| loss.abs() < 1e-9), "{losses:?}");
    }

    #[test]
    fn a_stall_of_a_second_costs_its_window_a_tenth() {
        let mut traced = [50.0; 200];
        traced[..10].fill(0.0);
        let losses = by_window(&[50.0; 30], &traced, &[50.0; 30]);
        assert!((losses[0] - 0.1).abs() < 1e-9);
        assert_eq!(losses.last(), Some(&0.0));
    }
}
